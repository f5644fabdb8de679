"""The HTTP side of `bench serve`."""

import contextlib
import errno
import ipaddress
import json
import time
import urllib.request
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp

from foveal.bench.reply import Reply, StreamError, StreamReader, error_message, printable
from foveal.bench.spool import SpooledBody
from foveal.utils.host import allow_many_files

TIMEOUT_SECONDS = 6 * 3600  # A request may queue behind all the others.
MAX_ERROR_BYTES = 64 << 10
# A compressor would hold chunks back.
HEADERS = {"content-type": "application/json", "accept-encoding": "identity"}
FAILURES = (StreamError, aiohttp.ClientError, OSError, ValueError)


@dataclass(frozen=True)
class Server:
    base_url: str
    endpoint: str
    headers: Mapping[str, str]  # Their names are in lower case.
    verify_tls: bool = True


class Client:
    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self._server = server
        self._session = session

    async def send(self, body: SpooledBody, origin: float) -> Reply:
        """Its times count from `origin`, on `time.perf_counter`. A failure is a reply too."""
        url = self._server.base_url + self._server.endpoint
        headers = {"content-length": str(body.size)}
        reply = Reply(start=time.perf_counter() - origin)
        reader = StreamReader(reply)
        try:
            async with self._session.post(
                url, data=body.pieces(), headers=headers, allow_redirects=False
            ) as response:
                await _require_ok(response)
                async for received in response.content.iter_any():
                    reader.feed(received, time.perf_counter() - origin)
            reader.close(time.perf_counter() - origin)
        except FAILURES as error:
            reply.error = _cause(error)
        return reply

    async def first_model(self) -> tuple[str, str]:
        """The name that it is served under, and the one that it was loaded from."""
        url = f"{self._server.base_url}/v1/models"
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                await _require_ok(response)
                card = json.loads(await response.read())["data"][0]
            return str(card["id"]), str(card.get("root") or card["id"])
        except (json.JSONDecodeError, LookupError, TypeError):
            raise StreamError("/v1/models lists no model; name one with --model") from None
        except FAILURES as error:
            raise StreamError(_cause(error)) from error


@contextlib.asynccontextmanager
async def connect(server: Server) -> AsyncIterator[Client]:
    """With as many connections as there are requests in flight."""
    allow_many_files()
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=server.verify_tls),
        headers={**HEADERS, **server.headers},
        proxy=proxy_for(server.base_url),
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
    ) as session:
        yield Client(server, session)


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
    return urllib.request.getproxies().get(parts.scheme)


async def _require_ok(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        message = error_message(await response.content.read(MAX_ERROR_BYTES)) or response.reason
        raise StreamError(f"{response.url.path} answered {response.status}: {message}")


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError) and error.errno == errno.ECONNREFUSED:
        remedy = "start the server, or give its --port or --base-url"
        return f"nothing listens on {error.host}:{error.port}; {remedy}"
    return printable(str(error)) or type(error).__name__
