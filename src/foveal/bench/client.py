"""The requests that `bench serve` makes."""

import asyncio
import json
import time
import zlib
from collections.abc import Callable

import h11

from foveal.bench.connections import ConnectionPool
from foveal.bench.options import Server
from foveal.bench.reply import Reply, StreamError, StreamReader, printable
from foveal.bench.spool import SpooledBody
from foveal.utils.system import allow_many_files
from foveal.version import __version__

TIMEOUT_SECONDS = 6 * 3600  # A request may queue behind all the others.
HEADERS = {
    "user-agent": f"foveal/{__version__}",
    "accept": "*/*",
    "accept-encoding": "identity",  # A compressor would hold chunks back.
    "content-type": "application/json",
}


class Client:
    def __init__(self, server: Server) -> None:
        allow_many_files()
        self._endpoint = server.endpoint
        self._pool = ConnectionPool(server.base_url, HEADERS | server.header, server.insecure)

    async def send(self, body: SpooledBody, origin: float) -> Reply:
        """The reply's times count from `origin`, a `perf_counter`. A failure is a reply too."""
        reply = Reply(start=time.perf_counter() - origin)
        reader = StreamReader(reply)
        try:
            await self._request(
                self._endpoint, body, lambda data: reader.feed(data, time.perf_counter() - origin)
            )
            reader.close(time.perf_counter() - origin)
        except StreamError as error:
            reply.error = printable(str(error))
        return reply

    async def first_model(self) -> tuple[str, str]:
        """The name that the server's first model is served under, and its checkpoint's name."""
        text = bytearray()
        await self._request("/v1/models", None, text.extend)
        try:
            card = json.loads(text)["data"][0]
            return str(card["id"]), str(card.get("root") or card["id"])
        except (ValueError, LookupError, TypeError):
            raise StreamError("/v1/models lists no model; name one with --model") from None

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    async def _request(
        self, path: str, body: SpooledBody | None, on_data: Callable[[bytes], object]
    ) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await self._pool.request(path, body, on_data)
        except (StreamError, h11.ProtocolError, zlib.error, OSError, ValueError) as error:
            raise StreamError(printable(str(error)) or type(error).__name__) from error
