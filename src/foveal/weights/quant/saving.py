"""Writes a checkpoint with the weights that in-flight quantization makes."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from foveal.backends.backend import Backend
from foveal.backends.quantized import QuantizedMatrix
from foveal.errors import InputError, ModelError
from foveal.hub.layout import NAMED_TEMPLATES
from foveal.hub.settings import Settings
from foveal.utils.arrays import Array
from foveal.weights.precision import PrecisionPlan, Role
from foveal.weights.quant import compressed_saving
from foveal.weights.quant.bitsandbytes import saving as nf4_saving
from foveal.weights.quant.in_flight import Quantizer
from foveal.weights.safetensors_file import PIECE_BYTES, StoredTensor
from foveal.weights.safetensors_writer import TensorInfo, Writer

# Other copies of the weights, and their indexes.
NOT_COPIED = (
    ".safetensors",
    ".index.json",
    ".bin",
    ".pt",
    ".pth",
    ".gguf",
    ".h5",
    ".msgpack",
    ".onnx",
    "adapter_config.json",  # The adapter's weights stay behind too.
)


class Form(Protocol):
    """A module that saves quantized weights. It names their tensors by what follows `.weight`."""

    def describe(
        self, matrices: Any, uncalled: Sequence[str], routers: Sequence[str]
    ) -> dict[str, object]:
        """The last two name weights of linear layers that have stayed plain."""

    def entries(self, matrix: Any, tensor: StoredTensor) -> dict[str, TensorInfo]: ...

    def pieces(self, matrix: Any, tensor: StoredTensor) -> Iterator[tuple[str, Array]]: ...


def save(
    source: Path,
    tensors: Mapping[str, StoredTensor],
    roles: Mapping[str, Role],
    out: Path,
    ops: Backend,
    method: str,
) -> None:
    """`out` appears whole, or not at all."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} exists already, and is not an empty folder")
    form: Form = nf4_saving if method == "bitsandbytes" else compressed_saving
    # PyTorch's own multi-head attention reads these without calling their layers.
    stacked = "in_proj_weight"
    uncalled = [f"{n.removesuffix(stacked)}out_proj.weight" for n in tensors if n.endswith(stacked)]
    linear = [n for n, t in tensors.items() if n.endswith(".weight") and len(t.shape) == 2]
    roles = _with_unused([name for name in linear if name not in uncalled], roles)
    plan = PrecisionPlan(method=method)
    methods = {name: own for name, role in roles.items() if (own := plan[role].method)}
    quantizer = Quantizer(ops, method, sum(math.prod(tensors[name].shape) for name in methods))
    matrices = {name: quantizer(name, tensors[name], own) for name, own in methods.items()}
    routers = [name for name, role in roles.items() if role is Role.ROUTER]
    out = out.resolve()
    draft = out.with_name(f".{out.name}.{secrets.token_hex(4)}.partial")
    try:
        draft.mkdir(parents=True)
        with quantizer:
            _write_weights(tensors, matrices, form, draft / "model.safetensors")
        for path in [*source.iterdir(), *source.glob(NAMED_TEMPLATES)]:
            if path.is_file() and not path.name.endswith(NOT_COPIED):
                (copy := draft / path.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
        config = Settings.read(source / "config.json").values
        config = {**config, "quantization_config": form.describe(matrices, uncalled, routers)}
        (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        draft.rename(out)
    except OSError as error:
        raise ModelError(f"{out} cannot be written: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _with_unused(names: Sequence[str], roles: Mapping[str, Role]) -> dict[str, Role]:
    """Other libraries load layers that Foveal skips, such as a tower's last block or a draft head.
    Each of those is saved as its namesakes are that do load."""

    def kind(name: str) -> tuple[str, bool]:
        return name.split(".")[-2], bool(compressed_saving.IN_TOWER.match(name))

    known = {kind(name): roles[name] for name in names if name in roles}
    return {
        name: roles.get(name) or known.get(kind(name), Role.TOWER if kind(name)[1] else Role.MLP)
        for name in names
    }


def _write_weights(
    tensors: Mapping[str, StoredTensor],
    matrices: Mapping[str, QuantizedMatrix],
    form: Form,
    path: Path,
) -> None:
    entries: dict[str, TensorInfo] = {}
    for name, tensor in tensors.items():
        plain = {"": TensorInfo(tensor.dtype, tensor.shape, tensor.size)}
        own = form.entries(matrices[name], tensor) if name in matrices else plain
        entries |= {name + end: info for end, info in own.items()}
    with path.open("wb") as file:
        writer = Writer(file, entries)
        for name, tensor in tensors.items():
            for end, data in (
                form.pieces(matrices[name], tensor) if name in matrices else _copied(tensor)
            ):
                writer.append(name + end, data)


def _copied(tensor: StoredTensor) -> Iterator[tuple[str, Array]]:
    for start in range(0, tensor.size, PIECE_BYTES):
        yield "", tensor.read_bytes(start, min(PIECE_BYTES, tensor.size - start))
