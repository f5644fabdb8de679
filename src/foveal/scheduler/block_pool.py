"""Hands out KV blocks or state slots by number, and remembers what the full ones hold."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    """Every block is either in use, free and empty, or free but still cached."""

    def __init__(self, blocks: int, grows: bool = True) -> None:
        """Unless it `grows`, it evicts a cached block sooner than take an untouched one."""
        self.blocks, self.grows = blocks, grows
        self._users: dict[int, int] = {}
        # Blocks from this number on were never used. They go last, so their memory stays untouched.
        self.untouched = 0
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_of: dict[Hashable, int] = {}
        self._hash_of: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return self.blocks - len(self._users)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self.untouched < self.blocks and (self.grows or not self._evictable):
            block = self.untouched
            self.untouched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            self.unpublish(block)
        self._users[block] = 1
        return block

    def share(self, content: Hashable) -> int:
        """Adds a user to the block that holds this content, and returns it."""
        block = self._block_of[content]
        self._evictable.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1
        return block

    def holds(self, content: Hashable) -> bool:
        return content in self._block_of

    def find(self, content: Hashable) -> int | None:
        return self._block_of.get(content)

    def publish(self, block: int, content: Hashable) -> bool:
        """Returns False if another block holds that content already."""
        if is_new := content not in self._block_of:
            self._block_of[content], self._hash_of[block] = block, content
        return is_new

    def unpublish(self, block: int) -> None:
        del self._block_of[self._hash_of.pop(block)]

    def discard(self, content: Hashable) -> None:
        """Forgets this content if it is cached and unused, so that its block serves next."""
        if (block := self._block_of.get(content, -1)) in self._evictable:
            del self._evictable[block]
            self.unpublish(block)
            self._empty.append(block)

    def release(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block] == 0:
            del self._users[block]
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def forget_contents(self) -> None:
        self._empty += self._evictable
        self._evictable.clear()
        self._block_of.clear()
        self._hash_of.clear()
