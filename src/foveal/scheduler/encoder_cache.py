"""Decides which images' embeddings are kept. The workers hold the embeddings themselves."""

from collections import OrderedDict
from dataclasses import dataclass

from foveal.scheduler.sequence import MediaRange

SMALL_SHARE = 0.25


@dataclass
class _Entry:
    size: int
    pins: int = 0


class EncoderCache:
    """Sizes count embeddings. An entry takes its room from the moment that it is asked for.

    Small items are pinned within a share of their own, so that large ones cannot keep them out.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._pinned_sizes = {False: 0, True: 0}  # By `is_small`.
        self.pending: dict[str, MediaRange] = {}  # The items that are not encoded yet.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # Least recently used first.
        self._dropped: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def is_small(self, item: MediaRange) -> bool:
        return item.num_embeddings <= self.capacity * SMALL_SHARE / 4

    def pin(self, item: MediaRange) -> bool:
        """Keeps the item's entry, or makes one. Returns False if pinned entries leave no room."""
        is_small, size = self.is_small(item), item.num_embeddings
        if item.key not in self._entries:
            pinned, share = (
                self._pinned_sizes[is_small],
                SMALL_SHARE if is_small else 1 - SMALL_SHARE,
            )
            if pinned and pinned + size > share * self.capacity:  # Alone, an item of any size runs.
                return False
            self._shrink_to(self.capacity - size)
            self._entries[item.key] = _Entry(size)
            self.size += size
            self.pending[item.key] = item
        entry = self._entries[item.key]
        self._pinned_sizes[is_small] += 0 if entry.pins else size
        entry.pins += 1
        return True

    def unpin(self, item: MediaRange) -> None:
        entry = self._entries[item.key]
        entry.pins -= 1
        self._pinned_sizes[self.is_small(item)] -= 0 if entry.pins else entry.size
        self._entries.move_to_end(item.key)
        if not entry.pins and item.key in self.pending:
            self._drop(item.key)

    def mark_encoded(self, key: str) -> None:
        del self.pending[key]

    def take_dropped(self) -> list[str]:
        dropped, self._dropped = self._dropped, []
        return dropped

    def drop_unpinned(self) -> None:
        self._shrink_to(0)

    def _shrink_to(self, size: int) -> None:
        while self.size > max(size, sum(self._pinned_sizes.values())):
            self._drop(next(key for key, entry in self._entries.items() if not entry.pins))

    def _drop(self, key: str) -> None:
        self.size -= self._entries.pop(key).size
        self.pending.pop(key, None)
        self._dropped.append(key)
