"""Replays a small step as a CUDA graph, padded with zeros to the next size that was captured."""

import bisect
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from foveal.backends.backend import Input
from foveal.backends.cuda.gpu import Gpu, GraphPool
from foveal.utils.arrays import Array

# The captured sizes, in rows. A larger step runs longer than Python takes to launch it anyway.
BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))


def buckets(largest: int) -> list[int]:
    return sorted({min(size, largest) for size in BUCKETS})


class StaticInput:
    """A graph's input buffer, whose address is fixed. Rows past the latest values are zeros."""

    def __init__(self, gpu: Gpu, spec: Input) -> None:
        self._gpu, self._per_row, self._spare, self._filled = gpu, spec.per_row, spec.spare, 0
        dtype, (rows, *rest) = getattr(torch, np.dtype(spec.dtype).name), spec.shape
        self.rows = torch.zeros(rows + spec.spare, *rest, dtype=dtype, device=gpu.device)

    def padded(self, size: int) -> Tensor:
        """Returns the part of the buffer that the graph of this size reads."""
        return self.rows[: size * self._per_row + self._spare]

    def holds(self, values: Array | Tensor, size: int) -> bool:
        return len(values) <= size * self._per_row

    def fill(self, values: Array | Tensor) -> None:
        count = len(values)
        if count:
            source = values if isinstance(values, Tensor) else self._gpu.staged(values)
            self.rows[:count].copy_(source, non_blocking=True)
        if count < self._filled:
            self.rows[count : self._filled].zero_()
        self._filled = count


class GraphReplay:
    memory_bytes = 0  # A trial run measures the graphs' memory, so none is declared here.

    def __init__(
        self,
        gpu: Gpu,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Input],
        is_eager: bool,
    ) -> None:
        self._function = function
        self._inputs = [StaticInput(gpu, spec) for spec in inputs]
        self._sizes = [] if is_eager else buckets(inputs[0].shape[0])
        pool = GraphPool()
        self._graphs = {
            size: pool.capture(partial(function, *(x.padded(size) for x in self._inputs)))
            for size in reversed(self._sizes)  # The smaller ones reuse the memory of the largest.
        }

    def __call__(self, *inputs: Array | Tensor) -> Sequence[Tensor]:
        pairs = list(zip(self._inputs, inputs, strict=True))
        for buffer, values in pairs:
            buffer.fill(values)
        fitting = self._sizes[bisect.bisect_left(self._sizes, len(inputs[0])) :]
        if fitting and all(buffer.holds(values, fitting[0]) for buffer, values in pairs):
            replay, outputs = self._graphs[fitting[0]]
            replay()
            return outputs
        return self._function(*(buffer.rows[: len(values)] for buffer, values in pairs))
