"""Aligned memory on huge pages, committed as it is first touched."""

import math
from collections import defaultdict

import numpy as np

from foveal.utils import system
from foveal.utils.arrays import Array

PAGE = 4096  # No system has smaller pages, and nothing here needs the real size.
HUGE_PAGE = 2 << 20
# One huge photo should not leave gigabytes behind. Its ops dwarf the cost of fresh pages.
MAX_KEPT_BUFFER = 64 << 20


def reserve(size: int) -> Array:
    """`size` zero bytes."""
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    memory = np.frombuffer(system.map_pages(max(size, 1) + slack, huge=bool(slack)), np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE if slack else 0
    return memory[start : start + size]


def size_of(shape: tuple[int, ...], dtype: type[np.generic]) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def view(memory: Array, shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
    return memory[: size_of(shape, dtype)].view(dtype).reshape(shape)


class Slabs:
    """Zeroed memory for weights, laid end to end so that small matrices share huge pages."""

    SLAB = 256 << 20

    def __init__(self) -> None:
        self._rest: Array = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
        size = size_of(shape, dtype)
        if size > len(self._rest):
            self._rest = reserve(max(size, self.SLAB))
        taken, self._rest = self._rest, self._rest[-(-size // 64) * 64 :]
        return view(taken, shape, dtype)


class BufferPool:
    """Reuses activation buffers, since faulting in fresh pages can cost more than an op.

    A recording has a pool of its own. There, a buffer whose tensor has died may serve later ops of
    the same recording, but goes back to the parent only when the pool itself dies.
    """

    def __init__(self, parent: "BufferPool | None" = None) -> None:
        self._parent = parent
        self._free: defaultdict[int, list[Array]] = defaultdict(list)
        self._touched: dict[int, int] = {}  # The most that was asked of each buffer, by its id.

    @property
    def total_bytes(self) -> int:
        """Counts the bytes that its buffers commit. The rest of each is never touched."""
        return sum(self._touched.values())

    def take(self, size: int) -> Array:
        rounded = max(PAGE, 1 << (size - 1).bit_length())
        try:  # Popping is atomic, which matters since another thread may be recording.
            buffer = self._free[rounded].pop()
        except IndexError:
            buffer = self._parent.take(rounded) if self._parent else reserve(rounded)
        self._touched[id(buffer)] = max(self._touched.get(id(buffer), PAGE), size)
        return buffer

    def give_back(self, buffer: Array) -> None:
        self._free[len(buffer)].append(buffer)

    def __del__(self) -> None:
        if self._parent:
            for size, buffers in self._free.items():
                for buffer in buffers if size <= MAX_KEPT_BUFFER else ():
                    self._parent.give_back(buffer)


class Lease:
    """A buffer that returns to its pool when the last tensor on it dies."""

    __slots__ = ("_pool", "buffer")

    def __init__(self, pool: BufferPool, buffer: Array) -> None:
        self._pool = pool
        self.buffer = buffer

    def __del__(self) -> None:
        self._pool.give_back(self.buffer)
