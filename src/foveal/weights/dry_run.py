"""Builds a model on tensors that hold nothing, to find what its config would be refused for."""

import math
from pathlib import Path
from typing import Any, cast

import numpy as np

from foveal.backends.backend import Backend
from foveal.backends.ops import Precision
from foveal.errors import ModelError
from foveal.utils.arrays import Floats
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.safetensors_file import RowReader, StoredTensor
from foveal.weights.source import Weights

# Here no stored tensor can contradict a config. The largest models have a third of these tensors.
MAX_TENSORS, MAX_READ_VALUES = 300_000, 1 << 27


class BlankTensor(StoredTensor):
    def read(self) -> Floats:
        if math.prod(self.shape) > MAX_READ_VALUES:
            raise ModelError(f"the config implies the shape {list(self.shape)} for {self.name}")
        return np.zeros(self.shape, np.float32)


class BlankCheckpoint(Checkpoint):
    """Has any tensor that is asked for, in any shape."""

    def __init__(self) -> None:
        super().__init__(Path(), {})
        self._taken = 0

    def take(self, name: str, shape: tuple[int, ...]) -> Any:
        self._taken += 1
        if self._taken > MAX_TENSORS:
            raise ModelError(f"the config implies more than {MAX_TENSORS:,} tensors")
        return BlankTensor(name, "F32", shape, Path(), 0, 0)

    def row_reader(self, table: object) -> RowReader:
        return cast(RowReader, None)


class NoOps:
    def __init__(self, precision: Precision = "bfloat16") -> None:
        self.precision = precision

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None


def blank_weights(checkpoint: Checkpoint | None = None) -> Weights:
    return Weights(checkpoint or BlankCheckpoint(), cast(Backend, NoOps()))
