"""The client as coroutines use it. `LLM` starts sooner without asyncio, so this stands apart."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TypeVar

from foveal.outputs import RequestOutput
from foveal.prompts.multimodal.decode_queue import Claim
from foveal.serving.client import EngineClient, Stream, Submission
from foveal.serving.inbox import Event, Inbox, output_of
from foveal.serving.pools import Pool

T = TypeVar("T")
Outputs = AsyncIterator[RequestOutput]


@asynccontextmanager
async def running(
    client: EngineClient, submissions: Sequence[Submission]
) -> AsyncIterator[Outputs]:
    """Raises if any is invalid, before any runs. Leaving the block frees whatever is left."""
    events = asyncio.Queue[Event]()

    async def outputs() -> Outputs:
        while stream.unfinished:
            if not events.empty():  # A backlog must not keep the other streams off the event loop.
                await asyncio.sleep(0)
            yield output_of(stream.noted(await events.get()))

    inbox = Inbox(events.put_nowait, asyncio.get_running_loop())
    with closing(Stream(client, inbox)) as stream:
        await asyncio.wrap_future(stream.add(submissions))
        yield outputs()


async def aside(client: EngineClient, pool: Pool, work: Callable[[], T]) -> T:
    """Runs work that needs no engine, such as tokenizing, on the client's pools."""
    with closing(Claim(client.decode_queue)) as claim:
        client.decode_queue.charge(claim, 0)  # It keeps no pixels, so it need not wait for room.
        return await asyncio.wrap_future(client.pools.submit(pool, partial(claim.run, work)))
