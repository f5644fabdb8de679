"""The application: its middleware, its pages, and the routes about models and adapters."""

import os
import time
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from foveal.errors import EngineError, FovealError
from foveal.hub import names
from foveal.lora_request import LoRARequest
from foveal.protocols.bodies import Body, Text
from foveal.protocols.errors import APIError
from foveal.protocols.responses.store import ResponseStore
from foveal.protocols.tokenizing import tokenizer_info
from foveal.server.access_log import AccessLog
from foveal.server.audio_routes import add_audio
from foveal.server.catalog import Entry
from foveal.server.load import Load
from foveal.server.middleware import REQUEST_ID, RequestIds, RequireHost, RequireKey
from foveal.server.model_routes import ModelRoutes
from foveal.server.models import Models
from foveal.server.ocr_routes import add_ocr
from foveal.server.ollama_routes import add_ollama
from foveal.server.options import ServerOptions
from foveal.server.playground_routes import add_playground
from foveal.server.transport import Json, error_response, owner_of, read_body
from foveal.serving import coroutines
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


def make_app(models: Models, flags: ServerOptions, is_on_loopback: bool) -> ASGIApp:
    about: dict[str, Any] = {
        "title": "Foveal",
        "version": __version__,
        "root_path": flags.root_path.rstrip("/"),
    }
    is_plain = flags.disable_fastapi_docs
    app = (
        FastAPI(openapi_url=None, **about) if is_plain else FastAPIOffline(redoc_url=None, **about)
    )
    routes, outline = ModelRoutes(app, models, flags), app.openapi
    app.openapi = cache(lambda: routes.describe(outline()))  # type: ignore[method-assign]
    _add_response_routes(app, models.responses)
    add_ollama(app, routes)
    _add_model_list(app, models)
    add_ocr(routes)
    add_audio(routes)
    _add_status_routes(app, routes)
    _add_adapter_routes(app, models)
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
    guarded = RequestIds(app) if flags.enable_request_id_headers else app
    return guarded if flags.disable_uvicorn_access_log else AccessLog(guarded, flags)


def _add_response_routes(app: FastAPI, responses: ResponseStore) -> None:
    @app.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str, request: Request) -> Response:
        stored = responses.get(owner_of(request.scope), response_id)
        return Response(stored.response, media_type=Json.media_type)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        responses.delete(owner_of(request.scope), response_id)
        return Json({"id": response_id, "object": "response", "deleted": True})


def _add_model_list(app: FastAPI, models: Models) -> None:
    created = int(time.time())

    def cards(entry: Entry) -> dict[str, dict[str, Any]]:
        card = _card(entry, models.loaded().get(entry)) | {"created": created}
        found = {name: {"id": name, **card} for name in entry.names}
        for name, lora in entry.adapters.items():
            parent = lora.base_model_name or entry.name
            found[name] = {"id": name, **card, "root": lora.path, "parent": parent}
        return found

    @app.get("/v1/models")
    async def listing() -> Response:
        found = [card for entry in await models.entries() for card in cards(entry).values()]
        return Json({"object": "list", "data": found})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        own = cards(entry := await models.find(name))
        return Json(own[names.match(name, own) or entry.name])


def _card(entry: Entry, load: Load | None) -> dict[str, Any]:
    about = entry.description
    context, modalities, ocr_prompt = about.context, about.modalities, about.ocr_prompt
    if load:
        builder = load.served.client.builder
        media, recipe = builder.prompts.media, builder.ocr_recipe
        context, modalities = builder.rules.max_length, (*(media.modalities if media else ()),)
        ocr_prompt = recipe.prompt if recipe else None
    elif isinstance(asked := entry.options.max_model_len, int):
        context = asked
    return {
        "object": "model",
        "owned_by": "foveal",
        "root": entry.options.model,
        "parent": None,
        "permission": [],
        "max_model_len": context or None,
        "input_modalities": ["text", *modalities],
        "ocr_prompt": ocr_prompt,
        "kind": about.kind,
        "capabilities": about.capabilities,
        "loaded": bool(load),
    }


def _add_status_routes(app: FastAPI, routes: ModelRoutes) -> None:
    models = routes.models

    @app.get("/tokenizer_info")
    async def about_tokenizer(request: Request, model: str | None = None) -> Response:
        name = (await models.find(model)).name  # Any web page can GET, so this downloads nothing.
        return routes.holding(request, name, None, lambda served: Json(tokenizer_info(served)))

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    async def health() -> Response:
        try:
            models.check_health()
        except EngineError:  # No key guards this route, so the cause is only in the log.
            raise APIError("the engine has stopped or stalled", status=503) from None
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return Json({"version": __version__, "commit": COMMIT})

    @app.get("/load")
    async def load() -> Response:
        return Json({"server_load": models.sequences})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(
            generate_latest(models.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )


def _add_adapter_routes(app: FastAPI, models: Models) -> None:
    """These are off by default, since they let a client read the server's disk and the hub."""
    if os.environ.get(ADAPTERS_SWITCH, "").strip().lower() not in ("1", "true"):
        return

    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        body = await read_body(request, LoadBody, ADAPTER_BODY_BYTES)
        entry = await models.find(None if models.catalog.only else body.model)
        lora = LoRARequest(body.lora_name, len(entry.adapters) + 1, body.lora_path)
        async with models.hold(entry.name) as served:
            check = partial(served.client.builder.adapters.find, lora)
            await coroutines.aside(served.client, "urls", check)
        models.catalog.offer(entry, lora, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        name = (await read_body(request, UnloadBody, ADAPTER_BODY_BYTES)).lora_name
        if not ((entry := models.catalog.known(name)) and entry.adapters.pop(name, None)):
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
