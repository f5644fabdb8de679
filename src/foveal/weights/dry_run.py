"""Builds a model on tensors that hold nothing, to find what its config would be refused for."""

from pathlib import Path
from typing import Any, cast

import numpy as np

from foveal.backends.ops import Ops
from foveal.utils.arrays import Floats
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.safetensors_file import RowReader, StoredTensor
from foveal.weights.source import Weights


class BlankTensor(StoredTensor):
    def read(self) -> Floats:
        return np.zeros(self.shape, np.float32)


class BlankCheckpoint(Checkpoint):
    """Has any tensor that is asked for, in any shape."""

    def __init__(self) -> None:
        super().__init__(Path(), {})

    def take(self, name: str, shape: tuple[int, ...]) -> Any:
        return BlankTensor(name, "F32", shape, Path(), 0, 0)

    def row_reader(self, table: object) -> RowReader:
        return cast(RowReader, None)


class NoOps:
    precision = "bfloat16"

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None


def blank_weights(checkpoint: Checkpoint | None = None) -> Weights:
    return Weights(checkpoint or BlankCheckpoint(), cast(Ops, NoOps()))
