"""The routes that take a body, and the OpenAPI schema that describes them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.responses import Response

from foveal.prompts.processor import Prompt
from foveal.protocols.bodies import DetokenizeBody, Envelope, TokenizeBody
from foveal.protocols.messages.body import CountBody
from foveal.protocols.messages.endpoint import Messages
from foveal.protocols.routes import ROUTES, Route, route_by_fields
from foveal.protocols.served import ServedModel
from foveal.protocols.tokenizing import detokenize, tokenize
from foveal.server.options import ServerOptions
from foveal.server.replies import respond
from foveal.server.request_ids import HEADER
from foveal.server.transport import ResponseWriter, WhileConnected, read_body, to_json_in_pieces
from foveal.serving import coroutines
from foveal.serving.pools import Pool, pool_of_chat, pool_of_text

logger = logging.getLogger("foveal")

Handler = Callable[[Any, str | None], Response]  # It gets the body, and the request's id.


class ModelRoutes:
    def __init__(self, app: FastAPI, served: ServedModel, flags: ServerOptions) -> None:
        self._app, self._served, self._flags = app, served, flags
        self._bodies: dict[str, type[Envelope]] = {}
        for path, route in ROUTES.items():
            self._add(path, route.body, partial(self._run, route), route.summary)
        self._add("/invocations", Envelope, self._invoke, "Take any of those bodies, for SageMaker")
        self._add("/v1/messages/count_tokens", CountBody, self._count, "Count a prompt's tokens")
        self._add("/tokenize", TokenizeBody, self._tokenize, "Tokenize a prompt or a chat")
        self._add("/detokenize", DetokenizeBody, self._detokenize, "Turn token ids into text")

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

    def _add(self, path: str, kind: type[Envelope], handler: Handler, summary: str) -> None:
        async def handle(request: Request) -> Response:
            body = await read_body(request, kind, self._flags.max_body_bytes)
            self._served.require_model(body.model)
            return handler(body, request.headers.get(HEADER))

        self._bodies[path] = kind
        self._app.post(path, summary=summary)(handle)

    def _run(self, route: Route, body: Envelope, request_id: str | None) -> Response:
        endpoint = route.endpoint(self._served, body, request_id)
        if self._flags.enable_log_requests:
            logger.info("request %a: %a", endpoint.id, endpoint.params)
            if self._flags.max_log_len:
                endpoint.prepares = [
                    partial(self._logged, endpoint.id, p) for p in endpoint.prepares
                ]
        return WhileConnected(partial(respond, self._served.client, endpoint))

    def _logged(self, id_: str, prepare: Callable[[], Prompt]) -> Prompt:
        prompt = prepare()
        logger.info(
            "prompt of %a: %a", id_, (prompt.text or prompt.token_ids)[: self._flags.max_log_len]
        )
        return prompt

    def _invoke(self, body: Envelope, request_id: str | None) -> Response:
        route = route_by_fields(self._served, fields := dict(body))
        return self._run(route, route.body.of(fields), request_id)

    def _count(self, body: CountBody, request_id: str | None) -> Response:
        endpoint = Messages(self._served, body, request_id)
        return self._aside(endpoint.pool, endpoint.count)

    def _tokenize(self, body: TokenizeBody, _: str | None) -> Response:
        pool = (
            pool_of_chat(body.messages) if body.prompt is None else pool_of_text(len(body.prompt))
        )
        return self._aside(pool, partial(tokenize, self._served, body))

    def _detokenize(self, body: DetokenizeBody, _: str | None) -> Response:
        return self._aside(pool_of_text(len(body.tokens)), partial(detokenize, self._served, body))

    def _aside(self, pool: Pool, work: Callable[[], object]) -> Response:
        async def reply(writer: ResponseWriter) -> None:
            client = self._served.client
            await writer.reply(
                await coroutines.aside(client, pool, lambda: to_json_in_pieces(work()))
            )

        return WhileConnected(reply)
