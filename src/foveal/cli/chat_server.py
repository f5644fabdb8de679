"""The model of `foveal chat --url`, which is behind any server with OpenAI's API."""

import asyncio
import base64
import contextlib
import json
import os
import re
from collections.abc import Callable
from io import BytesIO
from typing import Any

from foveal.errors import InputError
from foveal.media.kinds import has_pages
from foveal.utils.openai_client import ChunkReader, OpenAIClient, ServerError


class Server:
    def __init__(self, url: str, key: str | None) -> None:
        if not (found := re.fullmatch(r"(?i)https?://[^/]+(/.*)?", url := url.rstrip("/"))):
            raise InputError(f"--url must start with http:// or https://, unlike {url!r}")
        self.url = url if found[1] else f"{url}/v1"
        key = key or os.environ.get("VLLM_API_KEY")
        self.headers = {"authorization": f"Bearer {key}"} if key else {}

    async def get(self, url: str, path: str) -> Any:
        """The reply's JSON, or None if it is not JSON."""
        text = bytearray()
        try:
            async with OpenAIClient(url, self.headers) as client:
                await client.request(path, text.extend)
        except ServerError as error:
            if error.status == 401:
                raise ServerError(f"{error}; it needs the right --api-key") from error
            raise
        with contextlib.suppress(ValueError):
            return json.loads(text)


class RemoteModel:
    def __init__(
        self, url: str, name: str | None, key: str | None, sampling: dict[str, Any]
    ) -> None:
        self._server = server = Server(url, key)
        cards = asyncio.run(server.get(server.url, "/models"))
        self._fields = {"model": name or _usual_model(cards), "stream": True, **sampling}

    def __call__(self, messages: list[Any], show: Callable[[str, str], None]) -> str | None:
        fields = self._fields | {"messages": [*map(_as_json, messages)]}
        return asyncio.run(self._answer(BytesIO(json.dumps(fields).encode()), show))

    async def _answer(self, body: BytesIO, show: Callable[[str, str], None]) -> str | None:
        chunks = ChunkReader(show)
        async with OpenAIClient(self._server.url, self._server.headers) as client:
            await client.request("/chat/completions", chunks.feed, body)
        chunks.close()
        return chunks.finish_reason


def _usual_model(cards: Any) -> str:
    """The first that chats, and of those the first in memory."""
    try:
        best = max(cards["data"], key=lambda c: (c.get("kind") == "chat", bool(c.get("loaded"))))
        return str(best["id"])
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ServerError("/models lists no model, as OpenAI's API would") from None


def _as_json(message: dict[str, Any]) -> dict[str, Any]:
    def part(given: dict[str, Any]) -> dict[str, Any]:
        if given["type"] == "text":
            return given
        if (kind := given["type"]) != "file":
            return {"type": f"{kind}_url", f"{kind}_url": {"url": _url(f"{kind}/mp4", given[kind])}}
        if has_pages(data := given["file"]["file_data"]):
            name = os.path.basename(given["file"]["filename"])
            return {
                "type": "file",
                "file": {"filename": name, "file_data": _url("application/pdf", data)},
            }
        return {"type": "image_url", "image_url": {"url": _url("image/jpeg", data)}}

    content = message["content"]
    return message if isinstance(content, str) else message | {"content": [*map(part, content)]}


def _url(usual_type: str, data: bytes) -> str:
    """Servers know a file by its content, and ask only for a type of the right kind."""
    return f"data:{usual_type};base64,{base64.b64encode(data).decode()}"
