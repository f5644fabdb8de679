"""The thread that steps an engine, and passes its outputs to event loops."""

import asyncio
import atexit
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeAlias

from foveal.engine.engine import Engine
from foveal.errors import EngineError, StepError
from foveal.outputs import RequestOutput
from foveal.requests.request import Request

logger = logging.getLogger("foveal")

News: TypeAlias = RequestOutput | StepError


TICK_SECONDS = 0.5
STALL_TICKS = 20


class Reader(NamedTuple):
    loop: asyncio.AbstractEventLoop | None  # None if any thread may fill the queue.
    news: asyncio.Queue[News] | queue.SimpleQueue[News]


class EngineLoop:
    """Any thread may call these methods. None but `stop` waits for a step."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: str | None = None  # Why it has stopped.
        self._is_stalled = False
        self._stopped = threading.Event()
        self._turns = 0  # Odd during a step.
        self.sequences = 0  # Of the requests that have not ended.
        self._orders: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._readers: dict[str, tuple[Reader, int]] = {}  # With the request's sequences.
        self._lock = threading.Lock()  # For the count, and to queue no request after a failure.
        self._thread = threading.Thread(target=self._run, name="foveal-engine", daemon=True)
        self._watcher = threading.Thread(target=self._watch, name="foveal-watch", daemon=True)
        self._thread.start()
        self._watcher.start()

    @property
    def trouble(self) -> str | None:
        """Why it should get no request. A stall may pass."""
        stall = f"no kernel has made progress for {STALL_TICKS * TICK_SECONDS:g} s"
        return self.failure or self.engine.executor.failure or (stall if self._is_stalled else None)

    def submit(self, request: Request, reader: Reader) -> None:
        with self._lock:
            if trouble := self.trouble:
                raise EngineError(trouble)
            self.sequences += len(request.choices)
            self._orders.put(partial(self._submit, request, reader))

    def abort(self, request_id: str) -> None:
        self.call(partial(self._abort, request_id))

    def call(self, order: Callable[[], object]) -> None:
        """Between two steps."""
        self._orders.put(order)

    def stop(self, reason: str = "the engine has been shut down") -> None:
        with self._lock:
            self.failure = self.failure or reason
            self._orders.put(bool)  # Wakes it.
        # Either thread may be the one to free the engine, and a daemon thread that does so while
        # the interpreter ends aborts the process. So both are joined, at the latest on exit.
        if threading.current_thread() in (self._thread, self._watcher):
            for thread in (self._thread, self._watcher):
                atexit.register(thread.join, STALL_TICKS * TICK_SECONDS)
            return
        # A kernel that hangs must not keep the process from ending.
        while self._thread.is_alive() and not self._is_stalled:
            self._thread.join(TICK_SECONDS)
        self._stopped.set()
        self._watcher.join()

    def _run(self) -> None:
        try:
            while not self.failure:
                if (self.engine.busy or self.engine.has_chores) and self._orders.empty():
                    self._step()
                else:
                    self._orders.get()()
        except BaseException as error:
            logger.exception("the engine has stopped")
            self.stop(f"the engine has stopped: {error!r}")
        with contextlib.suppress(queue.Empty):
            while True:
                self._orders.get_nowait()()
        self._fail(list(self._readers), str(self.failure))
        self.engine.executor.close()
        self._stopped.set()

    def _step(self) -> None:
        self._turns += 1
        try:
            outputs = self.engine.step(has_news=self._orders.qsize)
        except Exception as error:
            if self.engine.executor.failure:
                return self.stop(self.engine.executor.failure)
            logger.exception("a step failed")
            failed, cause = list(self._readers), repr(error)
            if isinstance(error, StepError):
                failed, cause = error.request_ids, repr(error.__cause__)
            for request_id in failed:
                self.engine.abort(request_id, "error")
            self._fail(failed, f"a step of the engine failed: {cause}")
        else:
            self._deliver((output.request_id, output) for output in outputs)
        finally:
            self._turns += 1

    def _watch(self) -> None:
        """A slow step is no stall, for as long as its kernels work."""
        still, before = 0, None
        while not self._stopped.wait(TICK_SECONDS):
            now = self._turns, self.engine.executor.progress()
            still, before = still + 1 if now == before and now[0] % 2 else 0, now
            self._is_stalled = still >= STALL_TICKS
            if still == STALL_TICKS:
                logger.error("the engine has stalled: %s", self.trouble)

    def _submit(self, request: Request, reader: Reader) -> None:
        self._readers[request.id] = reader, len(request.choices)
        if not self.failure:
            self.engine.submit(request)

    def _abort(self, request_id: str) -> None:
        if not self.failure and (output := self.engine.abort(request_id)):
            self._deliver([(request_id, output)])

    def _fail(self, request_ids: Iterable[str], message: str) -> None:
        self._deliver((request_id, StepError([request_id], message)) for request_id in request_ids)

    def _deliver(self, addressed: Iterable[tuple[str, News]]) -> None:
        """Wakes each event loop once, however many streams it has."""
        by_loop: dict[asyncio.AbstractEventLoop | None, list[tuple[Reader, News]]] = {}
        for request_id, news in addressed:
            reader, sequences = self._readers[request_id]
            if isinstance(news, EngineError) or news.finished:
                del self._readers[request_id]
                with self._lock:
                    self.sequences -= sequences
            by_loop.setdefault(reader.loop, []).append((reader, news))
        for loop, batch in by_loop.items():
            with contextlib.suppress(RuntimeError):  # It has closed, and nobody is reading.
                loop.call_soon_threadsafe(_hand_over, batch) if loop else _hand_over(batch)


def _hand_over(batch: list[tuple[Reader, News]]) -> None:
    for reader, news in batch:
        reader.news.put_nowait(news)
