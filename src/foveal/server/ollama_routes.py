"""Ollama's routes: those that run a model, and those that tell which models there are."""

import hashlib
import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from starlette.responses import Response

from foveal.protocols.errors import APIError
from foveal.protocols.keep_alive import seconds_of
from foveal.protocols.ollama.body import (
    EmbedBody,
    GenerateBody,
    Loading,
    OlderEmbedBody,
    OllamaChatBody,
    ShowBody,
)
from foveal.protocols.ollama.endpoint import Embed, OllamaChat, generate, idle_reply, timestamp
from foveal.protocols.routes import Route
from foveal.protocols.served import ServedModel
from foveal.server.catalog import Entry
from foveal.server.load import Load
from foveal.server.model_routes import ModelRoutes
from foveal.server.transport import Json, read_body
from foveal.version import __version__

# Clients turn features on by the version, so this is the Ollama whose API the routes follow.
API_VERSION = "0.24.0"
FOR_EVER = 100 * 365 * 86_400  # Ollama's command line prints "Forever" for over twenty years.
ROUTES = {
    "/api/chat": Route(OllamaChatBody, OllamaChat, "Answer a chat in Ollama's API"),
    "/api/generate": Route(GenerateBody, generate, "Answer a prompt in Ollama's API"),
    "/api/embed": Route(EmbedBody, Embed, "Embed texts in Ollama's API"),
    "/api/embeddings": Route(OlderEmbedBody, Embed, "Embed one text in Ollama's older API"),
}
SHOW_BODY = {"requestBody": {"content": {"application/json": {"example": {"model": "NAME"}}}}}
# No request changes which models the machine has.
REFUSED = {
    "pull": "run `foveal pull MODEL` on the server's machine",
    "delete": "run `foveal rm MODEL` on the server's machine",
    **dict.fromkeys(("create", "copy", "push"), "Foveal does not make or publish models"),
}


def add_ollama(app: FastAPI, routes: ModelRoutes) -> None:
    models = routes.models

    async def unload(body: Loading) -> Response | None:
        if not (body.only_loads and seconds_of(body.keep_alive) == 0):
            return None
        await models.unload(body.model)
        return Json(idle_reply(body, "unload"))

    def answer(route: Route, served: ServedModel, body: Loading, id_: str | None) -> Response:
        if body.only_loads:
            return Json(idle_reply(body, "load"))
        return routes.run(route, served, body, id_)

    for path, route in ROUTES.items():
        routes.add(path, route.body, partial(answer, route), route.summary, first=unload)

    @app.post("/api/show", summary="Describe a model in Ollama's API", openapi_extra=SHOW_BODY)
    async def show(request: Request) -> Response:
        body = await read_body(request, ShowBody, routes.flags.max_body_bytes)
        entry = await models.find(body.model or body.name)
        return Json(_shown(entry, models.loaded().get(entry)))

    @app.get("/api/tags", summary="List the models in Ollama's API")
    async def tags() -> Response:
        entries = await models.entries()
        listed = [_listed(name, e) for e in entries for name in (*e.names, *e.adapters)]
        return Json({"models": listed})

    @app.get("/api/ps", summary="List the models that are in memory")
    async def running() -> Response:
        await models.entries()  # That describes them.
        return Json({"models": [_running(*each) for each in models.loaded().items()]})

    @app.get("/api/version")
    async def api_version() -> Response:
        return Json({"version": API_VERSION, "foveal": __version__})

    async def refuse(request: Request) -> Response:
        action = request.url.path.rpartition("/")[2]
        raise APIError(f"/api/{action} is not supported; {REFUSED[action]}", status=501)

    for action in REFUSED:
        app.add_route(f"/api/{action}", refuse, ["POST", "DELETE"], include_in_schema=False)


def _listed(name: str, entry: Entry) -> dict[str, Any]:
    """Clients take a new digest for a changed model. It is not a hash of the weights."""
    digest = hashlib.sha256(ascii(entry.stored).encode()).hexdigest()
    size = entry.stored.size if entry.stored else 0
    return {"name": name, "model": name, "size": size, "digest": digest, **_about(entry)}


def _running(entry: Entry, load: Load) -> dict[str, Any]:
    return _listed(entry.name, entry) | {
        "size": load.memory_bytes,
        "size_vram": load.memory_bytes if entry.gpu_share else 0,
        "context_length": _context(entry, load),
        "expires_at": timestamp(min(load.expires_at, time.time() + FOR_EVER)),
    }


def _shown(entry: Entry, load: Load | None) -> dict[str, Any]:
    about = entry.description
    info = {
        "general.architecture": about.family,
        "general.parameter_count": about.parameters,
        f"{about.family}.context_length": _context(entry, load),
        f"{about.family}.embedding_length": about.width,
    }
    return {"model_info": info, "modelfile": "", "parameters": "", "template": "", **_about(entry)}


def _about(entry: Entry) -> dict[str, Any]:
    about = entry.description
    count = about.parameters
    details = {
        "parent_model": "",
        "format": about.format,
        "family": about.family,
        "families": [about.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M",
        "quantization_level": entry.options.quantization or about.quantization,
    }
    modified = timestamp(entry.stored.modified if entry.stored else 0)
    return {"modified_at": modified, "details": details, "capabilities": about.capabilities}


def _context(entry: Entry, load: Load | None) -> int:
    if load:
        return load.served.client.builder.rules.max_length
    asked = entry.options.max_model_len
    return asked if isinstance(asked, int) else entry.description.context
