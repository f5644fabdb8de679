"""Keeps a bounded number of items in flight, on an event loop of its own."""

import asyncio
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from foveal.batch.items import BatchItem
from foveal.batch.output import Row

MAX_HELD_BYTES = 256 << 20  # Documents, and lines that carry their images, wait in memory.
HEALTH_SECONDS = 1


class Window:
    """The caller's thread reads the items and takes the rows, so it may have a loop already."""

    def __init__(
        self,
        answer: Callable[[BatchItem], Coroutine[Any, Any, Row]],
        check_health: Callable[[], None],
        size: int,
    ) -> None:
        self._answer = answer
        self._check_health = check_health
        self._size = size
        self._sizes: dict[Future[Row], int] = {}  # Of the items in flight.
        self._held = 0
        self._finished: queue.SimpleQueue[Future[Row]] = queue.SimpleQueue()
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_run, args=[self._loop], name="foveal-batch", daemon=True)
        thread.start()
        # At exit too, while the thread can still answer.
        self.close = weakref.finalize(self, _stop, self._loop, thread)

    def rows(self, items: Iterable[BatchItem]) -> Iterator[Row]:
        for item in items:
            future = asyncio.run_coroutine_threadsafe(self._answer(item), self._loop)
            self._sizes[future] = item.size
            self._held += item.size
            future.add_done_callback(self._finished.put)
            # Just one, or a slow reader would empty the window before it is filled again.
            if not self._finished.empty():
                yield self._take()
            while len(self._sizes) >= self._size or self._held > MAX_HELD_BYTES:
                yield self._take()
        while self._sizes:
            yield self._take()

    def _take(self) -> Row:
        while True:
            try:
                future = self._finished.get(timeout=HEALTH_SECONDS)
            except queue.Empty:
                self._check_health()  # A stalled engine finishes nothing.
            else:
                self._held -= self._sizes.pop(future)
                return future.result()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # It cancels what is left.
        runner.get_loop().run_forever()


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(loop.stop)
    if threading.current_thread() is not thread:  # The collector may call this on any thread.
        thread.join()
