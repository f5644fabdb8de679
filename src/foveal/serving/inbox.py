"""How outputs cross from an engine's thread to the thread or the coroutine that reads them."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from foveal.outputs import RequestOutput

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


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


class Inbox(NamedTuple):
    put: Callable[[Event], None]
    loop: "AbstractEventLoop | None" = None  # If there is one, only its thread may call `put`.


def deliver(addressed: Iterable[tuple[Inbox, Event]]) -> None:
    """Wakes each event loop once, however many streams it has. Any thread may call this."""
    by_loop: dict[AbstractEventLoop | None, list[tuple[Inbox, Event]]] = {}
    for inbox, event in addressed:
        by_loop.setdefault(inbox.loop, []).append((inbox, event))
    for loop, batch in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is reading.
            loop.call_soon_threadsafe(_append, batch) if loop else _append(batch)


def _append(batch: list[tuple[Inbox, Event]]) -> None:
    for inbox, event in batch:
        inbox.put(event)
