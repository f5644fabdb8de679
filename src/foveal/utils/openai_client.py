"""A client of any server with OpenAI's API, for `foveal bench serve` and `foveal chat --url`.

It is built on aiohttp. httpx takes over twice the processor time for a chunk or a request, which
would show in a benchmark's latencies at the rate at which one GPU streams.
"""

import ipaddress
import json
import ssl
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping
from io import BytesIO
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from foveal.errors import FovealError
from foveal.version import __version__

TIMEOUT_SECONDS = 6 * 3600  # A request may queue behind all the others.
IDLE_SECONDS = 15  # A router may have forgotten a connection that has been idle for longer.
MAX_ERROR_BYTES, MAX_CAUSE_LENGTH = 64 << 10, 300
HEADERS = {
    "user-agent": f"foveal/{__version__}",
    "accept-encoding": "identity",  # A compressor would hold chunks back.
    "content-type": "application/json",
}


class ServerError(FovealError):
    """A request has failed. The message is one short line, which cannot drive a terminal."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        line = "".join(filter(str.isprintable, " ".join(cause.split())))
        super().__init__(line[:MAX_CAUSE_LENGTH])
        self.status = status


class OpenAIClient:
    """Has a connection for each request in flight. It must be made within an event loop."""

    def __init__(self, url: str, headers: Mapping[str, str], insecure: bool = False) -> None:
        """The names of the headers are in lower case. A key there replaces the URL's password."""
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise ServerError(f"the server's address is not valid: {error}") from None
        self._host = parts.netloc.rpartition("@")[2]
        self._url = url.replace(parts.netloc, self._host, 1) if "authorization" in headers else url
        connector = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=IDLE_SECONDS,
            ttl_dns_cache=None,  # A look-up would count towards some request's latency.
            ssl=not insecure and (parts.scheme == "http" or ssl.create_default_context()),
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            proxy=proxy_for(url),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS),
        )
        self._headers = HEADERS | dict(headers)  # A session's own headers would reach the proxy.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def request(
        self,
        path: str,
        on_data: Callable[[bytes], object],
        body: BytesIO | AsyncIterator[bytes] | None = None,
        size: int = 0,
    ) -> None:
        """Posts the body, or else gets the path. A body that comes in pieces needs its size."""
        headers = self._headers | ({"content-length": str(size)} if size else {})
        method, url = "POST" if body else "GET", self._url + path
        try:
            async with self._session.request(
                method, url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    cause = error_message(await _start_of(reply.content)) or reply.reason
                    message = f"{reply.url.path} answered {reply.status}: {cause}"
                    raise ServerError(message, reply.status)
                while received := await reply.content.readany():
                    on_data(received)
        except ServerError:
            raise
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ServerError(self._cause(error)) from error

    async def first_model(self, path: str) -> tuple[str, str]:
        """The name that the server's first model is served under, and its checkpoint's name."""
        text = bytearray()
        await self.request(path, text.extend)
        try:
            card = json.loads(text)["data"][0]
            return str(card["id"]), str(card.get("root") or card["id"])
        except (ValueError, LookupError, TypeError):
            raise ServerError(f"{path} lists no model, as OpenAI's API would") from None

    def _cause(self, error: Exception) -> str:
        """Several of aiohttp's own messages quote the URL, with its password."""
        match error:
            case aiohttp.ClientConnectorError(os_error=ConnectionRefusedError()):
                remedy = "start the server, or correct its address"
                return f"nothing listens on {error.host}:{error.port}; {remedy}"
            case aiohttp.ClientConnectorError():
                return f"cannot connect to {error.host}:{error.port}: {error.os_error}"
            case aiohttp.ClientHttpProxyError():
                return f"the proxy answered {error.status}: {error.message}"
            case aiohttp.ClientResponseError():
                return f"the reply is not HTTP: {error.message}"
            case aiohttp.ServerDisconnectedError():
                return "the server closed the connection without a reply"
            case aiohttp.InvalidURL():
                return f"the address {self._host}, or its proxy's, is not valid"
        return str(error) or type(error).__name__


class ChunkReader:
    """Reads a streamed answer's chunks from its events, wherever the network has cut them."""

    def __init__(self, on_choice: Callable[[str, str], object]) -> None:
        """`on_choice` gets the thought and the text of each chunk that has a choice."""
        self.finish_reason: str | None = None
        self.usage = (0, 0)  # The tokens of the prompt and of the answer, if the server says.
        self._on_choice, self._partial_line = on_choice, b""
        self._error_follows = self._has_choices = self._is_done = False

    def feed(self, received: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + received).split(b"\n")
        for line in filter(None, lines):
            name, _, value = line.partition(b":")
            value = value.strip()
            if name == b"error" or (name == b"data" and self._error_follows):
                raise ServerError(f"the stream reported an error: {error_message(value)}")
            if name == b"event":
                self._error_follows = value == b"error"
            elif name == b"data" and value == b"[DONE]":
                self._is_done = True
            elif name == b"data" and value:
                self._take(value)

    def close(self) -> None:
        """Raises unless the answer is whole."""
        self.feed(b"\n")
        if not self._has_choices:
            raise ServerError("the reply is not a stream of chunks with choices")
        if not (self.finish_reason or self._is_done):
            raise ServerError("the stream ended before its finish_reason")

    def _take(self, event: bytes) -> None:
        try:
            chunk = json.loads(event.decode(errors="replace"))
            is_error = chunk.get("error") or chunk.get("object") == "error"
            choice = (chunk.get("choices") or [None])[0]
            if usage := chunk.get("usage"):
                prompt, answer = usage.get("prompt_tokens"), usage.get("completion_tokens")
                self.usage = int(prompt or 0), int(answer or 0)
            if choice is not None:
                delta = choice.get("delta") or {}
                thought = delta.get("reasoning") or delta.get("reasoning_content")
                text = delta.get("content") or choice.get("text")
        except (ValueError, TypeError, LookupError, AttributeError):
            raise ServerError(f"a chunk is malformed: {error_message(event)}") from None
        if is_error:
            raise ServerError(f"the stream reported an error: {error_message(event)}")
        if choice is not None:
            self._has_choices = True
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            self._on_choice(str(thought or ""), str(text or ""))


def proxy_for(url: str) -> str | None:
    """The environment's proxy, but never for this machine."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        address = ipaddress.ip_address(host)
        is_local = address.is_loopback or address.is_unspecified
    except ValueError:
        is_local = host.rstrip(".").rpartition(".")[2] == "localhost"
    if is_local or urllib.request.proxy_bypass(host):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    if proxy and "://" not in proxy:
        return f"http://{proxy}"
    if proxy and (scheme := urlsplit(proxy).scheme) not in ("http", "https"):
        raise ServerError(f"a {scheme} proxy is not supported")
    return proxy


def error_message(body: bytes) -> str:
    """The message of an error in any of the usual shapes, or else the body itself."""
    text = body.decode(errors="replace")
    try:
        error: Any = json.loads(text)
    except ValueError:
        return text
    for key in ("error", "message", "detail"):
        if isinstance(error, dict):
            error = error.get(key) or error
    return error if isinstance(error, str) else text


async def _start_of(body: aiohttp.StreamReader) -> bytes:
    start = b""
    while piece := await body.read(MAX_ERROR_BYTES - len(start)):
        start += piece
    return start
