"""A folder's tensors, and the account of which have been used."""

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from foveal.errors import ModelError
from foveal.weights.safetensors_file import StoredTensor, read_header
from foveal.weights.settings import Settings


def weight_files(folder: Path) -> list[Path]:
    """The files that the weights should be in, whether or not they exist."""
    index = Settings.read(folder / "model.safetensors.index.json", required=False)
    shards = sorted({str(shard) for shard in index.section("weight_map").values.values()})
    if any(Path(shard).name != shard for shard in shards):
        raise ModelError(f"{index.origin} lists a file outside {folder}")
    single = folder / "model.safetensors"
    return [folder / shard for shard in shards] if shards and not single.is_file() else [single]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unused: dict[str, StoredTensor] = {}
        for path in weight_files(folder):
            if not path.is_file():
                raise ModelError(f"{folder} has no {path.name}; only safetensors weights load")
            for tensor in read_header(path):
                if self._unused.setdefault(tensor.name, tensor) is not tensor:
                    raise ModelError(f"tensor {tensor.name} is in two files of {folder}")
        self.parameters = sum(math.prod(tensor.shape) for tensor in self._unused.values())

    def take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._unused.pop(name, None)
        if tensor is None:
            raise ModelError(f"tensor {name} is missing from {self._folder}")
        if tensor.shape != shape:
            raise ModelError(
                f"tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def skip(self, pattern: str) -> None:
        self._unused = {k: v for k, v in self._unused.items() if not fnmatchcase(k, pattern)}

    def require_all_used(self) -> None:
        if self._unused:
            raise ModelError(
                f"{self._folder} has tensors that the model has no place for: "
                + _first_few(self._unused)
            )


def _first_few(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")
