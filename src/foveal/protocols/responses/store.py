"""Recent responses, in memory, for `previous_response_id`.

They are held as JSON, since parsed values can take many times its size.
"""

import threading
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from foveal.protocols.errors import APIError

MAX_RESPONSES = 10_000
OVERHEAD = 200  # The bytes of the objects around a turn's JSON, or around a response's.


@dataclass(eq=False, slots=True)
class Turn:
    """A request's own input, and its output. Later responses share it, so it counts once."""

    items: bytes
    previous: "Turn | None" = field(repr=False)
    users: int = 0  # The stored response that it ends, and the turns that follow it.

    def conversation(self) -> list["Turn"]:
        turns = [self]
        while turns[-1].previous:
            turns.append(turns[-1].previous)
        return turns[::-1]


class Stored(NamedTuple):
    response: bytes
    turn: Turn  # It holds the whole conversation, which so outlives the earlier responses.


@dataclass
class _Shelf:
    """One owner's responses, from the least recently used on."""

    stored: OrderedDict[str, Stored] = field(default_factory=OrderedDict)
    size: int = 0


class ResponseStore:
    """An owner sees only its own responses. When the store is full, the owner that has the most
    loses its least recently used. Any thread may call these methods."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._shelves: dict[str, _Shelf] = defaultdict(_Shelf)
        self._lock = threading.RLock()

    def get(self, owner: str, id_: str, param: str | None = None) -> Stored:
        with self._lock:
            if id_ not in (stored := self._shelves[owner].stored):
                problem = f"the response {id_[:200]!r} was not stored, or has been forgotten"
                remedy = "set store: false, and send the whole conversation as input"
                raise APIError(f"{problem}; {remedy}", param, 404)
            stored.move_to_end(id_)
            return stored[id_]

    def add(self, owner: str, id_: str, stored: Stored) -> bool:
        """Returns False for a conversation that there is no room for."""
        texts = stored.response, *(turn.items for turn in stored.turn.conversation())
        if sum(len(text) + OVERHEAD for text in texts) > self.most_bytes:
            return False
        with self._lock:
            own, shelves = self._shelves[owner], self._shelves.values()
            own.stored[id_] = stored
            own.size += _count(stored, 1)
            while sum(shelf.size for shelf in shelves) > self.most_bytes:
                _forget_one(max(shelves, key=lambda shelf: shelf.size))
            if sum(len(shelf.stored) for shelf in shelves) > MAX_RESPONSES:
                _forget_one(max(shelves, key=lambda shelf: len(shelf.stored)))
            return id_ in own.stored

    def delete(self, owner: str, id_: str) -> None:
        with self._lock:
            self.get(owner, id_)
            self._shelves[owner].stored.move_to_end(id_, last=False)
            _forget_one(self._shelves[owner])


def _forget_one(shelf: _Shelf) -> None:
    shelf.size -= _count(shelf.stored.popitem(last=False)[1], -1)


def _count(stored: Stored, change: int) -> int:
    """Adds or removes a user of a conversation. Returns the bytes that only this one holds."""
    size, turn = len(stored.response) + OVERHEAD, stored.turn
    while True:
        turn.users += change
        if turn.users != (change > 0):
            return size
        size += len(turn.items) + OVERHEAD
        if not turn.previous:
            return size
        turn = turn.previous
