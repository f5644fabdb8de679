"""Which KV blocks to commit while the engine is idle.

While the cache grows, every prompt lands on fresh pages. Faulting them in costs little on bare
metal, but several percent of a prefill in a virtual machine.
"""

from collections.abc import Callable

from foveal.scheduler.block_pool import BlockPool

MOST_BYTES = 256 << 20


class Prefaulter:
    """As many fresh blocks as the last spell of work took, since the next may be like it."""

    def __init__(self, commit: Callable[[int], int]) -> None:
        """`commit` takes a block, and returns its bytes: 0 if the device has no use for this."""
        self._commit = commit
        self._used = 0  # Blocks that had ever been handed out, at the last look.
        self._due = range(0)
        self._bytes_left = 0

    def is_short(self, pool: BlockPool) -> bool:
        if taken := pool.untouched - self._used:
            self._used = pool.untouched
            first = max(self._due.start, self._used)
            self._due = range(first, min(self._used + taken, pool.blocks))
            self._bytes_left = MOST_BYTES
        return bool(self._due) and self._bytes_left > 0

    def extend(self) -> None:
        """Commits one block, so that no request waits long. `is_short` must have said yes."""
        block, self._due = self._due[0], self._due[1:]
        self._bytes_left -= self._commit(block) or MOST_BYTES
