"""Finds and checks the adapter that a request asks for. Any thread may do so."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path

from foveal.errors import InputError, ModelError
from foveal.lora_request import LoRARequest
from foveal.weights.adapter import Adapter, LayerShape, version_of

KNOWN_ADAPTERS = 256  # Only their headers are kept.


class Adapters:
    def __init__(
        self,
        shapes: Mapping[str, LayerShape | None] | None,
        locate: Callable[[str], Path],
        default: Path | None,
    ) -> None:
        """`shapes` is None unless LoRA is enabled. `default` was named as the model."""
        self._locate, self._default = locate, default
        self.is_enabled = shapes is not None
        self._opened = lru_cache(KNOWN_ADAPTERS)(partial(_open, shapes or {}))
        if default:
            self._opened(default, version_of(default))

    def find(self, asked: LoRARequest | None) -> Adapter | None:
        if asked and not self.is_enabled:
            raise InputError("an adapter needs an engine that was started with enable_lora")
        try:
            folder = self._locate(asked.lora_path) if asked else self._default
            return self._opened(folder, version_of(folder)) if folder else None
        except ModelError as error:
            raise InputError(str(error)) from error


def _open(shapes: Mapping[str, LayerShape | None], folder: Path, version: str) -> Adapter:
    return Adapter.open(folder, shapes)
