"""Decides which images' embeddings are kept. The runner's encoder holds the embeddings."""

from collections import OrderedDict
from dataclasses import dataclass

from foveal.scheduler.sequence import MediaRange


@dataclass
class _Entry:
    size: int
    pins: int = 0


class EncoderCache:
    """Sizes count embeddings. An entry takes its room from the moment that it is asked for."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._pinned_size = 0
        self.pending: dict[str, MediaRange] = {}  # Not encoded yet, oldest first.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # Least recently used first.
        self._dropped: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def pin(self, media_range: MediaRange) -> bool:
        """Keeps the image's entry, or makes one. False if pinned entries leave no room."""
        if media_range.key not in self._entries:
            # An image larger than the whole cache still runs, alone.
            if self._pinned_size and self._pinned_size + media_range.num_embeddings > self.capacity:
                return False
            self._shrink_to(self.capacity - media_range.num_embeddings)
            self._entries[media_range.key] = _Entry(media_range.num_embeddings)
            self.size += media_range.num_embeddings
            self.pending[media_range.key] = media_range
        entry = self._entries[media_range.key]
        self._pinned_size += 0 if entry.pins else entry.size
        entry.pins += 1
        return True

    def unpin(self, media_range: MediaRange) -> None:
        entry = self._entries[media_range.key]
        entry.pins -= 1
        self._pinned_size -= 0 if entry.pins else entry.size
        self._entries.move_to_end(media_range.key)
        if not entry.pins and media_range.key in self.pending:
            self._drop(media_range.key)

    def mark_encoded(self, key: str) -> None:
        del self.pending[key]

    def take_dropped(self) -> list[str]:
        dropped, self._dropped = self._dropped, []
        return dropped

    def drop_unpinned(self) -> None:
        self._shrink_to(0)

    def _shrink_to(self, size: int) -> None:
        while self.size > max(size, self._pinned_size):
            self._drop(next(key for key, entry in self._entries.items() if not entry.pins))

    def _drop(self, key: str) -> None:
        self.size -= self._entries.pop(key).size
        self.pending.pop(key, None)
        self._dropped.append(key)
