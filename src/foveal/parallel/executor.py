"""Executors, through which an engine calls the ranks of one replica and watches their health."""

import logging
import os
import pickle
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from foveal.errors import EngineError
from foveal.parallel.rank import Rank

logger = logging.getLogger("foveal")

T = TypeVar("T")

# Timeouts count the watcher's ticks, not the clock, so a suspended host gets no rank blamed.
TICK_SECONDS = 0.25
PATIENCE_TICKS = 24


class RankLost(Exception):
    """A rank's process is gone. The message says how it ended."""


class Link(Protocol):
    """A connection to one rank's process. Any method but `kill` may raise RankLost."""

    def send(self, call: bytes) -> None: ...

    def receive(self) -> bytes: ...

    def pulse(self) -> int | None:
        """Returns the rank's progress counter, or None if no heartbeat is new. It never blocks."""

    def kill(self) -> None:
        """Ends the process, and with it any `send` or `receive` in another thread."""


class Executor(ABC):
    size = 1
    failure: str | None = None  # Why the executor has stopped. It never starts again.

    @abstractmethod
    def call(self, method: Callable[..., T], arguments: Mapping[int, tuple[Any, ...]]) -> list[T]:
        """Runs a Rank method concurrently on each rank that is a key of `arguments`."""

    def call_all(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        return self.call(method, dict.fromkeys(range(self.size), arguments))

    @abstractmethod
    def progress(self) -> int: ...

    def expect_progress(self) -> None:  # noqa: B027
        """Turns on hang detection. It is off at start-up, which may wait long for a download."""

    def close(self) -> None:  # noqa: B027
        """Ends the ranks' processes, if there are any."""


class InProcessExecutor(Executor):
    """Runs a single rank in the engine's own process."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank

    def call(self, method: Callable[..., T], arguments: Mapping[int, tuple[Any, ...]]) -> list[T]:
        return [method(self.rank, *own) for own in arguments.values()]

    def progress(self) -> int:
        return self.rank.progress()


class RemoteExecutor(Executor):
    """Runs ranks in other processes. If one dies or hangs, the executor ends them all.

    A rank's exception is only re-raised, provided that it leaves no rank waiting in a collective.
    """

    def __init__(self, links: Sequence[Link]) -> None:
        self.size, self.links = len(links), links
        self._pulses = [0] * len(links)
        self._events = 0  # This counter is odd while a call is under way.
        self._is_watched = False
        self._owner = os.getpid()
        self._closing, self._closed = threading.Lock(), threading.Event()
        # The main thread's calls run on this one, so that Ctrl-C cannot leave one half sent or
        # unanswered. Other threads do without, since it takes no work once the interpreter ends.
        self._caller, self._calling = ThreadPoolExecutor(1, "foveal-executor"), threading.Lock()
        self._watcher = threading.Thread(target=self._watch, name="foveal-watch", daemon=True)
        self._watcher.start()

    def call(self, method: Callable[..., T], arguments: Mapping[int, tuple[Any, ...]]) -> list[T]:
        if os.getpid() != self._owner:
            raise EngineError("a forked process cannot use its parent's ranks")
        distinct = {id(own): own for own in arguments.values()}
        pickled = {key: pickle.dumps((method, own)) for key, own in distinct.items()}
        calls = {rank: pickled[id(own)] for rank, own in arguments.items()}
        is_main = threading.current_thread() is threading.main_thread()
        sent = (
            self._caller.submit(self._in_turn, calls).result() if is_main else self._in_turn(calls)
        )
        replies = [*map(pickle.loads, sent)]
        for _, error in replies:
            if error:
                raise error from RankTraceback(error)
        return [result for result, _ in replies]

    @property
    def is_calling(self) -> bool:
        return self._events % 2 == 1

    def progress(self) -> int:
        return self._events + sum(self._pulses)

    def expect_progress(self) -> None:
        self._is_watched = True

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._end("the engine has been shut down", is_fault=False)
            if threading.current_thread() is not self._watcher:  # GC can run this on the watcher.
                self._watcher.join(PATIENCE_TICKS * TICK_SECONDS)

    def _in_turn(self, calls: Mapping[int, bytes]) -> list[bytes]:
        with self._calling:
            return self._exchange(calls)

    def _exchange(self, calls: Mapping[int, bytes]) -> list[bytes]:
        if self.failure:
            raise EngineError(self.failure)
        self._events += 1
        replies = []
        try:
            for rank, call in calls.items():
                self.links[rank].send(call)
            for rank in calls:
                replies.append(self.links[rank].receive())
        except RankLost as loss:
            self._end(f"rank {rank} {loss}")
            raise EngineError(self.failure) from None
        finally:
            self._events += 1
        return replies

    def _watch(self) -> None:
        silences, still, before = [0] * self.size, 0, self.progress()
        while not self._closed.wait(TICK_SECONDS):
            for rank, link in enumerate(self.links):
                try:
                    pulse = link.pulse()
                except RankLost as loss:
                    return self._end(f"rank {rank} {loss}")
                silences[rank] = silences[rank] + 1 if pulse is None and self._is_watched else 0
                self._pulses[rank] = self._pulses[rank] if pulse is None else pulse
            is_stuck = self._is_watched and self.is_calling and self.progress() == before
            still, before = still + 1 if is_stuck else 0, self.progress()
            if max(*silences, still) >= PATIENCE_TICKS:
                seconds, quietest = PATIENCE_TICKS * TICK_SECONDS, silences.index(max(silences))
                if silences[quietest] > PATIENCE_TICKS // 2:
                    return self._end(f"rank {quietest} has not answered for {seconds:g} s")
                return self._end(f"the ranks have made no progress for {seconds:g} s")
        return None

    def _end(self, reason: str, is_fault: bool = True) -> None:
        with self._closing:
            if self.failure:
                return
            self.failure = reason
            self._closed.set()
            if is_fault and self._is_watched:
                logger.error("%s, so its replica has stopped", reason)
            for link in self.links:
                link.kill()


class RankTraceback(Exception):
    def __init__(self, error: Exception) -> None:
        super().__init__(f"in a rank's process:\n{getattr(error, 'rank_traceback', '')}")
