"""The routes."""

import logging
import time
from functools import partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from foveal import __version__
from foveal.errors import EngineError, FovealError
from foveal.protocols.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from foveal.protocols.chat import Chat
from foveal.protocols.completions import Completions
from foveal.protocols.endpoint import Endpoint, ServedModel
from foveal.protocols.errors import APIError
from foveal.protocols.tokenizing import detokenize, tokenize
from foveal.server.adapters import add_adapter_routes
from foveal.server.auth import RequireKey
from foveal.server.metrics import observe
from foveal.server.options import ServerOptions
from foveal.server.responses import respond
from foveal.server.transport import (
    B,
    Json,
    ResponseWriter,
    WhileConnected,
    read_body,
    to_json_in_pieces,
)
from foveal.serving import coroutines
from foveal.serving.pools import Pool, pool_of_chat, pool_of_text

logger = logging.getLogger("foveal")

PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data: blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def make_app(served: ServedModel, flags: ServerOptions) -> FastAPI:
    app = FastAPI(root_path=flags.root_path.rstrip("/"), openapi_url=None)
    _add_model_routes(app, served, flags)
    _add_status_routes(app, served)
    add_adapter_routes(app, served)
    _add_playground(app)
    for kind in (APIError, FovealError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    if flags.api_key:
        app.add_middleware(RequireKey, keys=flags.api_key)
    if flags.allowed_origins:  # CORS runs before the key's check: a preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=flags.allowed_origins,
            allow_methods=flags.allowed_methods or ["*"],
            allow_headers=flags.allowed_headers or ["*"],
            allow_credentials=flags.allow_credentials,
            expose_headers=["Retry-After"],
        )
    return app


def _add_model_routes(app: FastAPI, served: ServedModel, flags: ServerOptions) -> None:
    async def read(request: Request, kind: type[B]) -> B:
        body = await read_body(request, kind, flags.max_body_bytes)
        served.require_model(body.model)
        return body

    def aside(pool: Pool, work: Any) -> Response:
        async def reply(writer: ResponseWriter) -> None:
            await writer.reply(
                await coroutines.aside(served.client, pool, lambda: to_json_in_pieces(work()))
            )

        return WhileConnected(reply)

    def generate(endpoint: Endpoint) -> Response:
        if flags.enable_log_requests:
            logger.info("request %a: %a", endpoint.id, endpoint.params)
        return WhileConnected(partial(respond, served.client, endpoint))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read(request, ChatBody)
        return generate(Chat(served, body, request.headers.get("x-request-id")))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await read(request, CompletionBody)
        return generate(Completions(served, body, request.headers.get("x-request-id")))

    @app.post("/tokenize")
    async def to_tokens(request: Request) -> Response:
        body = await read(request, TokenizeBody)
        pool = (
            pool_of_chat(body.messages) if body.prompt is None else pool_of_text(len(body.prompt))
        )
        return aside(pool, partial(tokenize, served, body))

    @app.post("/detokenize")
    async def to_text(request: Request) -> Response:
        body = await read(request, DetokenizeBody)
        return aside(pool_of_text(len(body.tokens)), partial(detokenize, served, body))


def _add_status_routes(app: FastAPI, served: ServedModel) -> None:
    client, media = served.client, served.client.prompts.media
    registry = observe(client, served.names[0])
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "foveal",
        "root": client.model,
        "parent": None,
        "permission": [],
        "max_model_len": client.builder.rules.max_length,
        "input_modalities": ["text", *(media.modalities if media else ())],
    }

    def cards() -> dict[str, dict[str, Any]]:
        return {name: {"id": name, **card} for name in served.names} | {
            name: {
                "id": name,
                **card,
                "root": lora.path,
                "parent": lora.base_model_name or served.names[0],
            }
            for name, lora in served.adapters.items()
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return Json({"object": "list", "data": [*cards().values()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in cards():
            raise APIError(f"the model {name!r} does not exist", "model", 404)
        return Json(cards()[name])

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health() -> Response:
        try:
            client.check_health()
        except EngineError:  # No key guards this route, so the cause is only in the log.
            raise APIError("the engine has stopped or stalled", status=503) from None
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return Json({"version": __version__})

    @app.get("/load")
    async def load() -> Response:
        return Json({"server_load": client.sequences})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _add_playground(app: FastAPI) -> None:
    pages = {file.name: file for file in (files(__package__) / "playground").iterdir()}

    @app.get("/playground/{name}")
    async def page(name: str) -> Response:
        if name not in pages:
            raise HTTPException(404)
        media_type = PAGE_TYPES.get(name.rpartition(".")[2], "image/svg+xml")
        return Response(pages[name].read_bytes(), headers=PAGE_HEADERS, media_type=media_type)

    @app.get("/")
    async def playground() -> Response:
        return await page("index.html")


async def _error_response(request: Request, error: Exception) -> Response:
    sent = _no_route(request, error) if isinstance(error, HTTPException) else APIError.of(error)
    return Json(sent.body, sent.status, sent.headers)


def _no_route(request: Request, error: HTTPException) -> APIError:
    asked = f"{request.method} {request.url.path[:200]}"
    if error.status_code == 405:
        remedy = f"it takes {(error.headers or {}).get('Allow')}"
    else:
        remedy = (
            "a client's base URL ends in /v1, which has /chat/completions, /completions and /models"
        )
    return APIError(f"there is no route {asked}; {remedy}", status=error.status_code)
