"""How outputs cross from an engine's thread to the thread or the coroutine that reads them."""

import asyncio
import contextlib
import queue
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from foveal.outputs import RequestOutput


class Failure(NamedTuple):
    """A request's last event, if it could not be prepared or its engine failed."""

    request_id: str
    error: BaseException
    cause: BaseException | None = None  # What a step raised.
    output: RequestOutput | None = None  # What it had so far, if its own work is what failed.
    is_lost: bool = False  # Its replica has stopped, so another one may still answer it.


Event: TypeAlias = RequestOutput | Failure


def output_of(event: Event) -> RequestOutput:
    if isinstance(event, Failure):
        raise event.error
    return event


class Inbox:
    """With an event loop, a coroutine on that loop reads it. Without one, a thread does."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.loop = loop
        self._for_thread: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._for_loop: asyncio.Queue[Event] = asyncio.Queue()

    @property
    def is_empty(self) -> bool:
        return self._for_thread.empty() and self._for_loop.empty()

    def get(self, timeout: float | None = None) -> Event:
        return self._for_thread.get(timeout=timeout)

    async def next(self) -> Event:
        if not self.is_empty:  # A backlog must not keep the other streams off the event loop.
            await asyncio.sleep(0)
        return await self._for_loop.get()

    def append(self, event: Event) -> None:
        """Only the loop's own thread may call this, if there is a loop."""
        (self._for_loop if self.loop else self._for_thread).put_nowait(event)


def deliver(addressed: Iterable[tuple[Inbox, Event]]) -> None:
    """Wakes each event loop once, however many streams it has. Any thread may call this."""
    by_loop: dict[asyncio.AbstractEventLoop | None, list[tuple[Inbox, Event]]] = {}
    for inbox, event in addressed:
        by_loop.setdefault(inbox.loop, []).append((inbox, event))
    for loop, batch in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is reading.
            loop.call_soon_threadsafe(_append, batch) if loop else _append(batch)


def _append(batch: list[tuple[Inbox, Event]]) -> None:
    for inbox, event in batch:
        inbox.append(event)
