"""`foveal ps`: the models that a server has in memory."""

import argparse
import asyncio
import time
from datetime import datetime
from typing import Any

from foveal.cli.chat_server import Server
from foveal.cli.table import table
from foveal.flags import Parser
from foveal.hub.names import size_text
from foveal.utils.openai_client import ServerError

YEAR = 365 * 86_400


def parser() -> Parser:
    parser = Parser("ps", "[--url URL]", "Lists the models that a server has in memory.")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="(default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="its key (default: VLLM_API_KEY)")
    return parser


def run(arguments: argparse.Namespace) -> None:
    server = Server(arguments.url, arguments.api_key)
    reply = asyncio.run(server.get(server.url.removesuffix("/v1"), "/api/ps"))
    try:
        rows = [*map(_row, reply["models"])]
    except (LookupError, TypeError, ValueError):
        raise ServerError("/api/ps does not list models, as Foveal's would") from None
    print(table([("NAME", "MEMORY", "ON", "CONTEXT", "UNLOADS"), *rows]))


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    left = max(0, datetime.fromisoformat(model["expires_at"]).timestamp() - time.time())
    when = f"in {left / 60:.0f} min" if left > 90 else f"in {left:.0f} s"
    device, context = "GPU" if model["size_vram"] else "CPU", f"{model['context_length']:,}"
    when = "never" if left > YEAR else when
    return str(model["name"]), size_text(model["size"]), device, context, when
