"""`record` and `defer` for a back end that simply calls the function."""

from collections.abc import Callable, Sequence
from typing import Any

from foveal.backends.backend import GenericBackend
from foveal.utils.arrays import Array, Floats


class EagerReplay:
    memory_bytes = 0

    def __init__(
        self, ops: GenericBackend[Any, Any], function: Callable[..., Sequence[Any]]
    ) -> None:
        self._ops = ops
        self._function = function

    def __call__(self, *inputs: Array) -> Sequence[Any]:
        return self._function(self._ops, *map(self._ops.tensor, inputs))


class EagerDeferred:
    """Cannot pause, so it takes a whole budget however large."""

    memory_bytes = 0

    def __init__(self, ops: GenericBackend[Any, Any], function: Callable[[Any], Any]) -> None:
        self._ops = ops
        self._function = function
        self.finished = False

    def advance(self, flops: float) -> float:
        self._output = self._function(self._ops)
        self.finished = True
        return flops

    def result(self) -> Floats:
        return self._ops.to_numpy(self._output).copy()
