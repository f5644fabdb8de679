"""Runs an endpoint's requests, and writes their outputs as one reply or as a stream."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from foveal.errors import InputError
from foveal.outputs import RequestOutput
from foveal.protocols.endpoint import Endpoint
from foveal.server.transport import ResponseWriter, to_json, to_json_in_pieces
from foveal.serving.client import EngineClient
from foveal.serving.coroutines import Outputs, running

# A reply with more tokens and logprobs is written on a thread, or every stream would wait for it.
LARGE_REPLY = 4096


async def respond(client: EngineClient, endpoint: Endpoint, writer: ResponseWriter) -> None:
    if not endpoint.body.stream:
        async with _running(client, endpoint) as stream:
            outputs = [output async for output in stream]
        [text] = await _encoded(map(endpoint.reply, [outputs]), outputs)
        await writer.reply(text)
        return
    async with writer.streaming(), _running(client, endpoint) as stream:
        await writer.start()
        async for output in stream:
            for text in await _encoded(endpoint.chunks(output), [output]):
                await writer.event(text)
        for chunk in endpoint.last_chunks():
            await writer.event(to_json(chunk))


@asynccontextmanager
async def _running(client: EngineClient, endpoint: Endpoint) -> AsyncIterator[Outputs]:
    try:
        async with running(client, endpoint.submissions()) as stream:
            yield stream
    except InputError as error:
        raise endpoint.blamed(error) from None


async def _encoded(bodies: Iterator[dict[str, Any]], outputs: Sequence[RequestOutput]) -> list[str]:
    """`bodies` is lazy, so that large ones are also built off the event loop."""

    def entries(rows: Sequence[Any] | None) -> int:
        return len(rows) * len(rows[-1] or ()) if rows else 0

    size = sum(
        len(delta.token_ids) + entries(delta.logprobs) + entries(output.prompt_logprobs)
        for output in outputs
        for delta in output.outputs
    )
    if size > LARGE_REPLY:
        return await asyncio.to_thread(list, map(to_json_in_pieces, bodies))
    return [*map(to_json, bodies)]
