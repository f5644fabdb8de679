"""Made-up weights in a model's shapes, to measure its speed without downloading it."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np

from foveal.utils.arrays import Array, Floats, Indices
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.dry_run import BlankCheckpoint, blank_weights
from foveal.weights.quant.layers import Stored
from foveal.weights.safetensors_file import PIECE_BYTES, RowReader, StoredTensor
from foveal.weights.source import Weights

PERIOD = 1_000_003  # The values repeat after a prime, so that no two rows of a matrix are equal.
SPREAD = 0.02


class DummyTensor(StoredTensor):
    """Its offset is a place in one endless run of bf16 noise, so it is cut as a file's would be."""

    def pieces(self, columns: range | None = None) -> Iterator[Array]:
        rows, width = math.prod(self.shape[:1]), math.prod(self.shape[1:])
        count, columns = PIECE_BYTES // (2 * width) + 1, columns or range(width)
        for start in range(0, rows, count):
            values = _noise(self.offset // 2 + start * width, min(count, rows - start) * width)
            yield np.ascontiguousarray(values.reshape(-1, width)[:, columns.start : columns.stop])

    def read_bytes(self, start: int = 0, count: int | None = None) -> Array:
        size = self.size - start if count is None else count
        return _noise((self.offset + start) // 2, size // 2).view(np.uint8)


class DummyCheckpoint(Checkpoint):
    def row_reader(self, table: Stored) -> RowReader:
        def read(rows: Indices) -> Floats:
            return np.concatenate(
                [cast(DummyTensor, table).rows(r, 1).read() for r in rows.tolist()]
            )

        return cast(RowReader, read)


def dummy_checkpoint(build: Callable[[Weights], object]) -> Checkpoint:
    """Builds the model once on blank tensors, to learn their names and shapes."""
    build(blank_weights(blank := BlankCheckpoint()))
    tensors: dict[str, Stored] = {
        name: DummyTensor(name, "BF16", shape, Path(), 2 * 7919 * number, 2 * math.prod(shape))
        for number, (name, shape) in enumerate(blank.taken.items())
    }
    return DummyCheckpoint(Path("the dummy weights"), tensors)


def _noise(start: int, count: int) -> Array:
    return np.resize(_one_period(), start % PERIOD + count)[start % PERIOD :]


@cache
def _one_period() -> Array:
    values = np.random.default_rng(0).standard_normal(PERIOD, np.float32) * np.float32(SPREAD)
    return (values.view(np.uint32) >> 16).astype(np.uint16)
