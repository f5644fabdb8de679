"""The two ways to run recorded ops: many times over, or once and a little at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foveal.backends.backend import Group
from foveal.backends.native import _kernels, memory
from foveal.backends.native.storage import Tensor
from foveal.utils.arrays import Array, Floats


@dataclass
class Replay:
    program: _kernels.Program
    buffers: memory.BufferPool  # The program's own. Other ops may reuse them once the pool dies.
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    memory_bytes: int

    def __call__(self, *inputs: Array) -> Sequence[Tensor]:
        for buffer, values in zip(self.inputs, inputs, strict=True):
            buffer.array[: len(values)] = values
        extents = [len(values) for values in inputs]
        self.program.replay(extents)
        return [
            Tensor(out.array if out.extent is None else out.array[: extents[out.extent]])
            for out in self.outputs
        ]


@dataclass
class Deferred:
    device: _kernels.Device
    program: _kernels.Program
    buffers: memory.BufferPool
    output: Tensor
    partners: Group | None  # The ranks that must first agree on where to pause.

    @property
    def memory_bytes(self) -> int:
        return self.buffers.total_bytes

    @property
    def finished(self) -> bool:
        return self.program.finished

    def advance(self, flops: float) -> float:
        if self.partners:  # A rank that paused early would leave the rest in a collective.
            costs = np.array([self.program.costs], np.float32)
            self.partners.all_reduce(costs)
            self.program.costs, self.partners = (costs[0] / self.partners.size).tolist(), None
        return self.program.advance(flops)

    def result(self) -> Floats:
        # All threads copy, since a large view's embeddings take many fresh pages.
        values = self.output.array
        copy, rows = np.empty(values.shape, np.float32), np.arange(len(values), dtype=np.int32)
        self.device.scatter_rows(values, rows, False, copy).run()
        return copy
