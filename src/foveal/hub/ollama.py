"""Ollama's store, in which a model is a manifest that lists its files by their digests."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from foveal.errors import InputError, ModelError
from foveal.hub.names import without_address
from foveal.hub.settings import Settings

LAYER = "application/vnd.ollama.image."
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
# The user's own store, and that of the service which Ollama's installer sets up on Linux.
USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
# Ollama's options that Foveal calls otherwise, and those that cannot change an answer here.
# A prompt is never cut to `num_ctx`: it is read whole, or refused.
OPTIONS = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
HARMLESS = {
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "num_gqa"),
    *("use_mmap", "use_mlock", "low_vram", "f16_kv", "logits_all", "vocab_only", "embedding_only"),
    *("draft_num_predict", "mirostat_eta", "mirostat_tau"),
}
NEUTRAL = {"mirostat": 0, "tfs_z": 1, "typical_p": 1}  # Foveal lacks these samplers.
PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def sampling(options: Mapping[str, Any]) -> dict[str, Any]:
    """Ollama's options under SamplingParams' names. One that Ollama lacks is left as it is."""
    ours = {OPTIONS.get(k, k): v for k, v in options.items() if v is not None and k not in HARMLESS}
    for name, least in (("max_tokens", 1), ("seed", 0)):  # Anything less means that there is none.
        if isinstance(ours.get(name), int) and ours[name] < least:
            del ours[name]
    if (window := ours.pop("repeat_last_n", -1)) == 0:
        ours |= PENALTIES
    asked = {name: ours.pop(name, neutral) != neutral for name, neutral in NEUTRAL.items()}
    is_penalized = any(ours.get(name, neutral) != neutral for name, neutral in PENALTIES.items())
    asked["repeat_last_n"] = window != -1 and is_penalized
    asked["penalize_newline"] = not ours.pop("penalize_newline", True) and is_penalized
    for name in filter(asked.get, asked):
        error = InputError(f"the option {name}={options[name]!r:.80} is not supported")
        error.param = name
        raise error
    return ours


def with_stop_tokens(ours: dict[str, Any], token_id: Callable[[str], int | None]) -> dict[str, Any]:
    """Ollama's stop strings match special tokens too, which are not in our answers' text."""
    stops = ours["stop"] if isinstance(ours.get("stop"), list) else []
    ids = [id_ for text in stops if isinstance(text, str) and (id_ := token_id(text)) is not None]
    return {"stop_token_ids": ids, **ours} if ids else ours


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
    def sampling(self) -> dict[str, Any]:
        """The Modelfile's PARAMETER lines."""
        blobs = self._layers.get("params")
        try:
            return sampling(Settings.read(blobs[-1]).values if blobs else {})
        except InputError as error:
            remedy = "generation_config='vllm' leaves out all its options"
            raise ModelError(f"{self._path}: {error}; {remedy}") from None

    @property
    def opening(self) -> list[dict[str, str]]:
        """The Modelfile's SYSTEM and MESSAGE lines, as the turns that open every chat."""
        turns = [{"role": "system", "content": text}] if (text := self._text("system")) else []
        try:
            turns += json.loads(self._text("messages") or "[]")
            return [{key: str(turn[key]) for key in ("role", "content")} for turn in turns]
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(f"the messages of {self._path} cannot be read: {error!r}") from error

    def _text(self, kind: str) -> str:
        try:
            return "".join(blob.read_text("utf-8") for blob in self._layers.get(kind, [])[-1:])
        except (OSError, UnicodeError) as error:
            raise ModelError(f"the {kind} of {self._path} cannot be read: {error}") from error
