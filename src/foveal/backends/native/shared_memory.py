"""The ranks of one host as a Group. A recording runs its collectives without any Python."""

from collections.abc import Sequence

from foveal.backends.native import _kernels
from foveal.utils.arrays import Array, Floats


class SharedMemoryGroup:
    size_in_bytes = staticmethod(_kernels.SharedMemoryGroup.bytes)

    def __init__(self, memory: Array, rank: int, size: int) -> None:
        """Every rank maps the same `memory`, which starts as zeros."""
        self.rank, self.size = rank, size
        self.native = _kernels.SharedMemoryGroup(memory, rank, size)
        self._device = _kernels.Device("portable", 1)  # For the calls outside any recording.

    def all_reduce(self, x: Floats) -> None:
        self._device.all_reduce(self.native, x).run()

    def all_gather(self, x: Floats, widths: Sequence[int], out: Floats) -> None:
        self._device.all_gather(self.native, x, widths, out).run()
