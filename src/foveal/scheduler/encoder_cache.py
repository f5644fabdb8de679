"""Decides which images' embeddings are kept. The runner's encoder holds the embeddings."""

from collections import OrderedDict
from dataclasses import dataclass

from foveal.scheduler.sequence import Span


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
        self.pending: dict[str, Span] = {}  # Not encoded yet, oldest first.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # Least recently used first.
        self._dropped: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def pin(self, span: Span) -> bool:
        """Keeps the image's entry, or makes one. False if pinned entries leave no room."""
        if span.key not in self._entries:
            # An image larger than the whole cache still runs, alone.
            if self._pinned_size and self._pinned_size + span.num_embeddings > self.capacity:
                return False
            self._shrink_to(self.capacity - span.num_embeddings)
            self._entries[span.key] = _Entry(span.num_embeddings)
            self.size += span.num_embeddings
            self.pending[span.key] = span
        entry = self._entries[span.key]
        self._pinned_size += 0 if entry.pins else entry.size
        entry.pins += 1
        return True

    def unpin(self, span: Span) -> None:
        entry = self._entries[span.key]
        entry.pins -= 1
        self._pinned_size -= 0 if entry.pins else entry.size
        self._entries.move_to_end(span.key)
        if not entry.pins and span.key in self.pending:
            self._drop(span.key)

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
