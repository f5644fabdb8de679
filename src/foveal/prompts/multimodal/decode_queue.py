"""Decides whose image is decoded next, so that a long queue waits as files and not as pixels."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from foveal.errors import EngineError
from foveal.media.decoding.process import SPARE_DECODERS, decoder_count

T = TypeVar("T")

READ_AHEAD_BYTES = 512 << 20  # Pixels that are decoded, and that the model has not yet read.


class DecodeQueue:
    """Grants turns by priority and arrival. Any thread may call these methods.

    Each kind of item has only a few decoders. A page may take long to draw, so one document gets
    only as many, and its kind has some to spare for other documents.
    """

    def __init__(self) -> None:
        self._decoders = decoder_count()
        self._busy: Counter[object] = Counter()  # By kind, and by document.
        self._waiting: dict[Claim, dict[object, int]] = {}  # With the limits that each is under.
        self._held: dict[Claim, int] = {}
        self._lock = threading.Lock()

    @property
    def is_full(self) -> bool:
        with self._lock:
            return sum(self._held.values()) > READ_AHEAD_BYTES

    @contextmanager
    def turn(self, claim: "Claim", kind: str, document: object = None) -> Iterator[None]:
        limits: dict[object, int] = {kind: self._decoders}
        if document:
            limits = {kind: self._decoders + SPARE_DECODERS, document: self._decoders}
        with self._changing():
            self._waiting[claim] = limits
        claim.wake.acquire()
        try:
            if claim.is_released:
                raise EngineError("the request has been withdrawn")
            yield
        finally:
            with self._changing():
                self._busy -= Counter(limits.keys())

    def charge(self, claim: "Claim", size: int) -> None:
        with self._lock:
            if not claim.is_released:
                self._held[claim] = self._held.get(claim, 0) + size

    def release(self, claim: "Claim") -> None:
        with self._changing():
            claim.is_released = True
            self._held.pop(claim, None)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """After the change, this wakes each claim that can go on. A released one only raises."""
        with self._lock:
            yield
            for claim, limits in sorted(self._waiting.items(), key=lambda entry: entry[0].order):
                is_free = all(self._busy[key] < most for key, most in limits.items())
                if (is_free and self._has_room(claim)) or claim.is_released:
                    del self._waiting[claim]
                    self._busy.update(limits.keys())
                    claim.wake.release()

    def _has_room(self, claim: "Claim") -> bool:
        """A request that has begun goes on. Less urgent ones' pixels count only against twice."""
        ahead = sum(size for other, size in self._held.items() if other.order[0] <= claim.order[0])
        fits = ahead <= READ_AHEAD_BYTES and sum(self._held.values()) <= 2 * READ_AHEAD_BYTES
        return fits or claim in self._held


@dataclass(eq=False)
class Claim:
    """One request's place in a queue. It is released when the model has read the prompt."""

    queue: DecodeQueue = field(default_factory=DecodeQueue)
    order: tuple[int, int] = (0, 0)  # The request's priority, and the number of its arrival.
    is_released: bool = False
    wake: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    def run(self, work: Callable[[], T]) -> T:
        """Runs work whose decoding goes under this claim."""
        context = Context()
        context.run(CLAIM.set, self)
        return context.run(work)

    def close(self) -> None:
        self.queue.release(self)


# The claim of the request that this thread is preparing. Without one, nothing is waited for.
CLAIM: ContextVar[Claim | None] = ContextVar("claim", default=None)
