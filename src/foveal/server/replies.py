"""Runs an endpoint's requests, and writes their outputs as one reply or as a stream."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from foveal.errors import InputError
from foveal.outputs import RequestOutput
from foveal.protocols.endpoint import Endpoint
from foveal.requests.pooling import PooledOutput
from foveal.server.transport import ResponseWriter, to_json, to_json_in_pieces
from foveal.serving.client import EngineClient
from foveal.serving.coroutines import Outputs, running

# A reply with more tokens and logprobs is written on a thread, or every stream would wait for it.
LARGE_REPLY = 4096


async def respond(client: EngineClient, endpoint: Endpoint, writer: ResponseWriter) -> None:
    if not endpoint.is_streamed:
        async with _running(client, endpoint) as stream:
            outputs = [output async for output in stream]
        [(text, _)] = await _encoded(map(endpoint.reply, [outputs]), outputs)
        await writer.reply(text)
        return
    async with writer.streaming(endpoint), _running(client, endpoint) as stream:
        await writer.start()
        async for output in stream:
            for event in await _encoded(endpoint.chunks(output), [output]):
                await writer.event(*event)
        for event in await _encoded(endpoint.last_chunks(), []):
            await writer.event(*event)


@asynccontextmanager
async def _running(client: EngineClient, endpoint: Endpoint) -> AsyncIterator[Outputs]:
    try:
        async with running(client, endpoint.submissions()) as stream:
            yield stream
    except InputError as error:
        raise endpoint.blamed(error) from None


async def _encoded(
    bodies: Iterable[dict[str, Any]], outputs: Sequence[RequestOutput]
) -> list[tuple[str, str | None]]:
    """Each body's JSON and type. `bodies` is lazy, so large ones are built off the loop too."""

    def entries(rows: Sequence[Any] | None) -> int:
        return len(rows) * len(rows[-1] or ()) if rows else 0

    size = sum(
        len(delta.token_ids) + entries(delta.logprobs) + entries(output.prompt_logprobs)
        for output in outputs
        for delta in output.outputs
    )
    size += sum(output.vector.size for output in outputs if isinstance(output, PooledOutput))
    encode = to_json_in_pieces if size > LARGE_REPLY else to_json
    texts = ((encode(body), body.get("type")) for body in bodies)
    return await asyncio.to_thread(list, texts) if size > LARGE_REPLY else [*texts]
