"""Ollama's store, in which a model is a manifest that lists its files by their digests."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foveal.errors import ModelError
from foveal.hub.names import without_address
from foveal.hub.settings import Settings

LAYER = "application/vnd.ollama.image."
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
# The user's own store, and that of the service which Ollama's installer sets up on Linux.
USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")


def is_manifest(path: Path) -> bool:
    """Its place is manifests/HOST/OWNER/MODEL/TAG."""
    return path.parts[-5:-4] == ("manifests",) and path.suffix != ".gguf"


def manifests() -> Iterator[tuple[str, Path]]:
    """Each model's name, as `ollama list` has it but for a leading hf.co, and its manifest."""
    chosen = os.environ.get("OLLAMA_MODELS")
    for store in [chosen] if chosen else USUAL_STORES:
        root = Path(os.path.expanduser(store), "manifests")
        for path in root.glob("*/*/*/[!.]*") if os.path.isdir(root) else ():
            name = path.parent.relative_to(root).as_posix().removeprefix("registry.ollama.ai/")
            yield f"{without_address(name.removeprefix('library/'))}:{path.name}", path


class Manifest:
    def __init__(self, path: Path) -> None:
        self._path, self._layers = path, dict[str, list[Path]]()
        for layer in Settings.read(path).get("layers", list[Any]()):
            own = Settings(layer if isinstance(layer, dict) else {}, str(path))
            if not DIGEST.fullmatch(digest := own.get("digest", "")):
                raise ModelError(f"{path} is damaged: a layer has the digest {digest[:80]!r}")
            blobs = self._layers.setdefault(own.get("mediaType", "").removeprefix(LAYER), [])
            blobs.append(path.parents[4] / "blobs" / digest.replace(":", "-"))

    @property
    def files(self) -> list[Path]:
        return [blob for blobs in self._layers.values() for blob in blobs]

    @property
    def model(self) -> Path:
        if "adapter" in self._layers:
            raise ModelError(f"{self._path} has an ADAPTER, and GGUF adapters are not supported")
        if len(blobs := self._layers.get("model", [])) != 1:
            raise ModelError(f"{self._path} is no single GGUF file: it may be a cloud or MLX model")
        return blobs[0]

    @property
    def projectors(self) -> list[Path]:
        return self._layers.get("projector", [])

    @property
    def parameters(self) -> Settings:
        """The Modelfile's PARAMETER lines."""
        blobs = self._layers.get("params")
        return Settings(
            Settings.read(blobs[-1]).values if blobs else {}, f"{self._path}, PARAMETER"
        )

    @property
    def system(self) -> str:
        return self._text("system")

    @property
    def messages(self) -> list[dict[str, str]]:
        """The turns that open every chat."""
        try:
            turns = json.loads(self._text("messages") or "[]")
            return [{key: str(turn[key]) for key in ("role", "content")} for turn in turns]
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(f"the messages of {self._path} cannot be read: {error!r}") from error

    def _text(self, kind: str) -> str:
        try:
            return "".join(blob.read_text("utf-8") for blob in self._layers.get(kind, [])[-1:])
        except (OSError, UnicodeError) as error:
            raise ModelError(f"the {kind} of {self._path} cannot be read: {error}") from error
