"""The adapters that a server offers by name, and vLLM's routes to load and unload them."""

import os

from fastapi import FastAPI, Request
from starlette.responses import PlainTextResponse, Response

from foveal.lora_request import LoRARequest
from foveal.protocols.bodies import Body, Text
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.server.transport import read_body
from foveal.serving import coroutines

SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
MAX_BODY_BYTES = 1 << 16


class UnloadBody(Body):
    lora_name: Text
    lora_int_id: int | None = None


class LoadBody(Body):
    lora_name: Text
    lora_path: Text
    load_inplace: bool = False


def add_adapter_routes(app: FastAPI, served: ServedModel) -> None:
    """They are off by default, since they let a client read the server's disk and the hub."""
    if os.environ.get(SWITCH, "").strip().lower() not in ("1", "true"):
        return

    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        body = await read_body(request, LoadBody, MAX_BODY_BYTES)
        lora = LoRARequest(body.lora_name, len(served.adapters) + 1, body.lora_path)
        await coroutines.aside(
            served.client, "urls", lambda: served.client.builder.adapters.find(lora)
        )
        served.offer(lora, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        name = (await read_body(request, UnloadBody, MAX_BODY_BYTES)).lora_name
        if not served.adapters.pop(name, None):
            raise APIError(f"the adapter {name[:200]!r} is not loaded", "lora_name", 404)
        return PlainTextResponse(f"Success: LoRA adapter {name!r} removed successfully.")
