"""The routes that run the model or its tokenizer, and how their replies and streams are written."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.responses import Response

from foveal.errors import InputError
from foveal.outputs import RequestOutput
from foveal.prompts.processor import Prompt
from foveal.protocols.blocks import Blocks
from foveal.protocols.bodies import DetokenizeBody, Envelope, TokenizeBody
from foveal.protocols.endpoint import Endpoint
from foveal.protocols.keep_alive import seconds_of
from foveal.protocols.messages.body import CountBody
from foveal.protocols.messages.endpoint import Messages
from foveal.protocols.responses.body import ResponsesBody
from foveal.protocols.responses.endpoint import Responses
from foveal.protocols.routes import ROUTES, Route, route_by_fields
from foveal.protocols.served import ServedModel
from foveal.protocols.tokenizing import detokenize, tokenize
from foveal.requests.pooling import PooledOutput
from foveal.server.middleware import REQUEST_ID
from foveal.server.models import Models
from foveal.server.options import ServerOptions
from foveal.server.transport import (
    ResponseWriter,
    WhileConnected,
    owner_of,
    read_body,
    reply_aside,
    require_known_page,
    to_json,
    to_json_in_pieces,
)
from foveal.serving.client import EngineClient
from foveal.serving.coroutines import Outputs, running
from foveal.serving.pools import pool_of_chat, pool_of_text

logger = logging.getLogger("foveal")

COUNTERS = (
    ("/v1/messages/count_tokens", CountBody, Messages),
    ("/v1/responses/input_tokens", ResponsesBody, Responses),
)
# It gets the model as the request's key sees it, the body, and the request's id.
Handler = Callable[[ServedModel, Any, str | None], Response]
FormReader = Callable[[Request, int], Awaitable[Envelope]]  # It is told the most bytes to read.
Counter = Callable[[ServedModel, Any, str | None], Blocks]
# A reply with more tokens and logprobs is written on a thread, or every stream would wait for it.
LARGE_REPLY = 4096


class ModelRoutes:
    """Adds the routes whose body names a model, which is held until the reply has ended."""

    def __init__(self, app: FastAPI, models: Models, flags: ServerOptions) -> None:
        self._app, self.models, self.flags = app, models, flags
        self._bodies: dict[str, type[Envelope]] = {}
        for path, route in ROUTES.items():
            self.add_route(path, route)
        self.add("/invocations", Envelope, self._invoke, "Take any of those bodies, for SageMaker")
        for path, body, kind in COUNTERS:
            self.add(path, body, partial(_count, kind), "Count a prompt's tokens")
        self.add("/tokenize", TokenizeBody, _tokenize, "Tokenize a prompt or a chat")
        self.add("/detokenize", DetokenizeBody, _detokenize, "Turn token ids into text")

    def describe(self, openapi: dict[str, Any]) -> dict[str, Any]:
        """FastAPI does not read these bodies, so it knows nothing of them."""
        references, schemas = models_json_schema(
            [(body, "validation") for body in self._bodies.values()],
            ref_template="#/components/schemas/{model}",
        )
        openapi.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        for path, body in self._bodies.items():
            content = {"application/json": {"schema": references[body, "validation"]}}
            openapi["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
        return openapi

    def add_route(self, path: str, route: Route) -> None:
        self.add(path, route.body, partial(self.run, route), route.summary)

    def add(
        self,
        path: str,
        kind: type[Envelope],
        handler: Handler,
        summary: str,
        read: FormReader | None = None,
        first: Callable[[Any], Awaitable[Response | None]] | None = None,
    ) -> None:
        """The body is JSON, unless there is a way to `read` it as a form.

        `first` may answer a body without its model.
        """

        async def handle(request: Request) -> Response:
            if read:
                require_known_page(request, self.flags.allowed_origins or ())
                body = await read(request, self.flags.max_body_bytes)
            else:
                body = await read_body(request, kind, self.flags.max_body_bytes)
            if first and (reply := await first(body)):
                return reply
            id_ = request.headers.get(REQUEST_ID)
            keep_alive = seconds_of(getattr(body, "keep_alive", None))
            return self.holding(request, body.model, keep_alive, lambda on: handler(on, body, id_))

        if not read:
            self._bodies[path] = kind
        self._app.post(path, summary=summary)(handle)

    def holding(
        self,
        request: Request,
        name: str | None,
        keep_alive: float | None,
        answer: Callable[[ServedModel], Response],
    ) -> Response:
        async def work(writer: ResponseWriter) -> None:
            async with self.models.hold(name, owner_of(request.scope), keep_alive) as served:
                await writer.send(answer(served))

        return WhileConnected(work)

    def run(
        self, route: Route, served: ServedModel, body: Envelope, request_id: str | None
    ) -> Response:
        endpoint = route.endpoint(served, body, request_id)
        if self.flags.enable_log_requests:
            logger.info("request %a: %a", endpoint.id, endpoint.params)
            if self.flags.max_log_len:
                endpoint.prepares = [
                    partial(self._logged, endpoint.id, p) for p in endpoint.prepares
                ]
        return WhileConnected(partial(respond, served.client, endpoint))

    def _logged(self, id_: str, prepare: Callable[[], Prompt]) -> Prompt:
        prompt = prepare()
        logger.info(
            "prompt of %a: %a", id_, (prompt.text or prompt.token_ids)[: self.flags.max_log_len]
        )
        return prompt

    def _invoke(self, served: ServedModel, body: Envelope, request_id: str | None) -> Response:
        route = route_by_fields(served, fields := dict(body))
        return self.run(route, served, route.body.of(fields), request_id)


def _count(kind: Counter, served: ServedModel, body: Envelope, id_: str | None) -> Response:
    endpoint = kind(served, body, id_)
    return reply_aside(served.client, endpoint.pool, endpoint.count)


def _tokenize(served: ServedModel, body: TokenizeBody, _: str | None) -> Response:
    pool = pool_of_chat(body.messages) if body.prompt is None else pool_of_text(len(body.prompt))
    return reply_aside(served.client, pool, partial(tokenize, served, body))


def _detokenize(served: ServedModel, body: DetokenizeBody, _: str | None) -> Response:
    pool = pool_of_text(len(body.tokens))
    return reply_aside(served.client, pool, partial(detokenize, served, body))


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
