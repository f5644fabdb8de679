"""The two ways to run recorded ops: many times over, or once and a little at a time."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from foveal.backends.native.storage import Tensor
from foveal.backends.ops import Input
from foveal.utils.arrays import Array, Floats

if TYPE_CHECKING:
    from foveal.backends.native.ops import Recorder


class Replay:
    def __init__(
        self,
        recorder: "Recorder",
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Input],
    ) -> None:
        self._recorder = recorder
        self._inputs = [recorder.new_input(spec, number) for number, spec in enumerate(inputs)]
        self._outputs = function(recorder, *self._inputs)
        self.memory_bytes = recorder.buffers.total_bytes + recorder.device.planned_scratch_bytes

    def __call__(self, *inputs: Array) -> Sequence[Tensor]:
        for buffer, values in zip(self._inputs, inputs, strict=True):
            buffer.array[: len(values)] = values
        extents = [len(values) for values in inputs]
        self._recorder.program.replay(extents)
        return [
            Tensor(out.array if out.extent is None else out.array[: extents[out.extent]])
            for out in self._outputs
        ]


class Deferred:
    def __init__(self, recorder: "Recorder", function: Callable[[Any], Tensor]) -> None:
        self._recorder = recorder
        self._output = function(recorder)
        self._partners = recorder.group  # The ranks that must first agree on where to pause.
        self.memory_bytes = recorder.buffers.total_bytes

    @property
    def finished(self) -> bool:
        return self._recorder.program.finished

    def advance(self, flops: float) -> float:
        program = self._recorder.program
        if self._partners:  # A rank that paused early would leave the rest in a collective.
            costs = np.array([program.costs], np.float32)
            self._partners.all_reduce(costs)
            program.costs, self._partners = (costs[0] / self._partners.size).tolist(), None
        return program.advance(flops)

    def result(self) -> Floats:
        # All threads copy, since a large view's embeddings take many fresh pages.
        values = self._output.array
        copy, rows = np.empty(values.shape, np.float32), np.arange(len(values), dtype=np.int32)
        self._recorder.device.scatter_rows(values, rows, False, copy).run()
        return copy
