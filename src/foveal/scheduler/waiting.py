"""The sequences that wait. Clients take turns, so that none waits for all of another's list."""

import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter

from foveal.scheduler.sequence import Sequence

BY_ORDER, BY_PLACE = attrgetter("order"), attrgetter("place")


@dataclass(eq=False)
class _Line:
    """One client's sequences of one priority, in order of arrival."""

    place: tuple[int, ...]  # Among the lines. It has the form of a sequence's order.
    sequences: list[Sequence] = field(default_factory=list)


class WaitingQueue:
    def __init__(self) -> None:
        self._lines: dict[tuple[int, int], _Line] = {}  # By priority and client.
        self._ranked: list[_Line] = []
        self._latest: tuple[int, ...] = ()  # The last arrival: an order without its priority.
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for line in self._ranked for sequence in line.sequences)

    def add(self, sequence: Sequence) -> None:
        if not (line := self._lines.get(key := _key(sequence))):
            line = self._lines[key] = _Line(sequence.order)
            bisect.insort(self._ranked, line, key=BY_PLACE)
        bisect.insort(line.sequences, sequence, key=BY_ORDER)
        self._latest = max(self._latest, sequence.order[1:])
        self._size += 1

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[_key(sequence)]
        line.sequences.remove(sequence)
        self._size -= 1
        if not line.sequences:
            self._ranked.remove(self._lines.pop(_key(sequence)))

    def first(self, running: Counter[int]) -> Sequence:
        """Of the most urgent, the client with the fewest `running` sequences goes next."""
        priority = self._ranked[0].place[0]
        # Among so many lines, one is of a client with nothing running.
        lines = takewhile(lambda line: line.place[0] == priority, self._ranked[: len(running) + 1])
        return min((line.sequences[0] for line in lines), key=lambda each: running[each.client])

    def take(self, sequence: Sequence) -> None:
        """Removes a sequence whose turn it is. The rest of its line goes behind all who wait."""
        self.remove(sequence)
        if line := self._lines.get(_key(sequence)):
            self._ranked.remove(line)
            line.place = (sequence.priority, *self._latest)
            bisect.insort(self._ranked, line, key=BY_PLACE)


def _key(sequence: Sequence) -> tuple[int, int]:
    return sequence.priority, sequence.client
