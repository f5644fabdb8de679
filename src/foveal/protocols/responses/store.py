"""Recent responses, in memory, for `previous_response_id`."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

from foveal.protocols.errors import APIError

MAX_RESPONSES = 10_000


@dataclass(eq=False)
class Turn:
    """A request's own input, and its output. Later responses share it, so it counts once."""

    items: list[Any]
    size: int
    users: int = 0


class Stored(NamedTuple):
    response: dict[str, Any]
    turns: tuple[Turn, ...]  # The whole conversation, so that it outlives the earlier responses.


class ResponseStore:
    """Forgets the least recently used response first. Any thread may call these methods."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self._bytes = most_bytes, 0
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, id_: str, param: str | None = None) -> Stored:
        with self._lock:
            if id_ not in self._stored:
                problem = f"the response {id_[:200]!r} was not stored, or has been forgotten"
                raise APIError(f"{problem}; send the whole conversation as input", param, 404)
            self._stored.move_to_end(id_)
            return self._stored[id_]

    def add(self, stored: Stored) -> bool:
        """Returns False for a conversation that is larger than the whole store."""
        if sum(turn.size for turn in stored.turns) > self.most_bytes:
            return False
        with self._lock:
            self._stored[stored.response["id"]] = stored
            self._count(stored, 1)
            while self._bytes > self.most_bytes or len(self._stored) > MAX_RESPONSES:
                self.delete(next(iter(self._stored)))
        return True

    def delete(self, id_: str) -> None:
        with self._lock:
            self._count(self.get(id_), -1)
            del self._stored[id_]

    def _count(self, stored: Stored, users: int) -> None:
        for turn in stored.turns:
            self._bytes += turn.size * (bool(turn.users + users) - bool(turn.users))
            turn.users += users
