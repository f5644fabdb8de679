"""Work that asks the model several times, with each question depending on the last answer."""

import contextvars
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from foveal.errors import OverloadedError
from foveal.outputs import RequestOutput
from foveal.serving.client import EngineClient, Stream, Submission
from foveal.serving.inbox import Event, Failure, Inbox, output_of

T = TypeVar("T")

MOST_THREADS = 256  # Each starts when it is first needed. Callers limit what they have in flight.
RETRY_SECONDS = 0.5


class Tasks:
    """Runs blocking functions on threads. Together they are one client of the engine."""

    _numbers = itertools.count()

    def __init__(self, client: EngineClient) -> None:
        self.client = client
        self._threads = ThreadPoolExecutor(MOST_THREADS, "foveal-task")
        self._stream = Stream(client, Inbox(self._deliver))
        self._lock = threading.Lock()  # Guards the stream.
        self._awaited: dict[str, Future[Event | None]] = {}
        self._closed = threading.Event()
        self._is_admitted = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        return self._threads.submit(partial(contextvars.copy_context().run, work))

    def ask(self, submissions: Sequence[Submission]) -> list[RequestOutput]:
        """Waits for their last outputs. Their ids are replaced, so any will do."""
        named = [replace(each, id=f"task-{next(self._numbers)}") for each in submissions]
        events = [future.result() for future in self._start(named)]
        with self._lock:
            if self._closed.is_set():
                raise CancelledError
            ended = [self._stream.noted(event) for event in events if event]
        return [*map(output_of, ended)]

    def close(self) -> None:
        """Stops all requests. Each task then gets a CancelledError from `ask`."""
        with self._lock:
            self._closed.set()
            self._stream.close()
            for id_ in [*self._awaited]:
                self._wake(id_, None)
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _start(self, submissions: list[Submission]) -> list[Future[Event | None]]:
        """A full queue turns new work away, but work that has begun waits for room."""
        futures = {each.id: Future[Event | None]() for each in submissions}
        while True:
            with self._lock:
                if self._closed.is_set():
                    raise CancelledError
                self._awaited.update(futures)
                try:
                    self._stream.add(submissions)
                except OverloadedError:
                    if not self._is_admitted:
                        raise
                else:
                    self._is_admitted = True
                    return [*futures.values()]
            self._closed.wait(RETRY_SECONDS)

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Failure) or event.finished:
            self._wake(event.request_id, event)

    def _wake(self, request_id: str, event: Event | None) -> None:
        if future := self._awaited.pop(request_id, None):
            future.set_result(event)
