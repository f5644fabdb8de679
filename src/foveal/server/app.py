"""The application: its middleware, its pages, and the routes about the model and its adapters."""

import os
import time
from functools import cache
from typing import Any

from fastapi import FastAPI, Request
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from foveal.errors import EngineError, FovealError
from foveal.lora_request import LoRARequest
from foveal.protocols.bodies import Body, Text
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.protocols.tokenizing import tokenizer_info
from foveal.server.middleware import REQUEST_ID, RequestIds, RequireHost, RequireKey
from foveal.server.model_routes import ModelRoutes
from foveal.server.options import ServerOptions
from foveal.server.playground_routes import add_playground
from foveal.server.transport import Json, error_response, owner_of, read_body
from foveal.serving import coroutines
from foveal.serving.metrics import observe
from foveal.version import COMMIT, __version__

ADAPTERS_SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
ADAPTER_BODY_BYTES = 1 << 16


class UnloadBody(Body):
    lora_name: Text
    lora_int_id: int | None = None


class LoadBody(Body):
    lora_name: Text
    lora_path: Text
    load_inplace: bool = False


def make_app(served: ServedModel, flags: ServerOptions, is_on_loopback: bool) -> ASGIApp:
    about: dict[str, Any] = {
        "title": "Foveal",
        "version": __version__,
        "root_path": flags.root_path.rstrip("/"),
    }
    is_plain = flags.disable_fastapi_docs
    app = (
        FastAPI(openapi_url=None, **about) if is_plain else FastAPIOffline(redoc_url=None, **about)
    )
    routes, outline = ModelRoutes(app, served, flags), app.openapi
    app.openapi = cache(lambda: routes.describe(outline()))  # type: ignore[method-assign]
    _add_response_routes(app, served)
    _add_status_routes(app, served)
    _add_adapter_routes(app, served)
    add_playground(app, flags.max_body_bytes)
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
            expose_headers=["Retry-After", REQUEST_ID],
        )
    if flags.allowed_hosts or (is_on_loopback and not flags.api_key):
        app.add_middleware(RequireHost, names=[flags.host, *(flags.allowed_hosts or ())])
    return RequestIds(app) if flags.enable_request_id_headers else app


def _add_response_routes(app: FastAPI, served: ServedModel) -> None:
    @app.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str, request: Request) -> Response:
        stored = served.responses.get(owner_of(request.scope), response_id)
        return Response(stored.response, media_type=Json.media_type)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        served.responses.delete(owner_of(request.scope), response_id)
        return Json({"id": response_id, "object": "response", "deleted": True})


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
        "ocr_prompt": client.builder.ocr_recipe and client.builder.ocr_recipe.prompt,
    }

    def cards() -> dict[str, dict[str, Any]]:
        found = {name: {"id": name, **card} for name in served.names}
        for name, lora in served.adapters.items():
            parent = lora.base_model_name or served.names[0]
            found[name] = {"id": name, **card, "root": lora.path, "parent": parent}
        return found

    @app.get("/v1/models")
    async def models() -> Response:
        return Json({"object": "list", "data": [*cards().values()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in cards():
            raise APIError(f"the model {name!r} does not exist", "model", 404)
        return Json(cards()[name])

    @app.get("/tokenizer_info")
    async def about_tokenizer() -> Response:
        return Json(tokenizer_info(served))

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    async def health() -> Response:
        try:
            client.check_health()
        except EngineError:  # No key guards this route, so the cause is only in the log.
            raise APIError("the engine has stopped or stalled", status=503) from None
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return Json({"version": __version__, "commit": COMMIT})

    @app.get("/load")
    async def load() -> Response:
        return Json({"server_load": client.sequences})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _add_adapter_routes(app: FastAPI, served: ServedModel) -> None:
    """These are off by default, since they let a client read the server's disk and the hub."""
    if os.environ.get(ADAPTERS_SWITCH, "").strip().lower() not in ("1", "true"):
        return

    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        body = await read_body(request, LoadBody, ADAPTER_BODY_BYTES)
        lora = LoRARequest(body.lora_name, len(served.adapters) + 1, body.lora_path)
        await coroutines.aside(
            served.client, "urls", lambda: served.client.builder.adapters.find(lora)
        )
        served.offer(lora, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        name = (await read_body(request, UnloadBody, ADAPTER_BODY_BYTES)).lora_name
        if not served.adapters.pop(name, None):
            raise APIError(f"the adapter {name[:200]!r} is not loaded", "lora_name", 404)
        return PlainTextResponse(f"Success: LoRA adapter {name!r} removed successfully.")


async def _error_response(request: Request, error: Exception) -> Response:
    sent = _no_route(request, error) if isinstance(error, HTTPException) else APIError.of(error)
    return error_response(request.scope, sent)


def _no_route(request: Request, error: HTTPException) -> APIError:
    asked = f"{request.method} {request.url.path[:200]}"
    if error.status_code == 405:
        remedy = f"it takes {(error.headers or {}).get('Allow')}"
    else:
        remedy = "the base URL ends in /v1 for OpenAI's clients, but not for Anthropic's"
    return APIError(f"there is no route {asked}; {remedy}", status=error.status_code)
