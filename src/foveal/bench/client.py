"""The requests that `bench serve` makes."""

import time

from foveal.bench.options import Server
from foveal.bench.reply import Reply, StreamReader
from foveal.bench.spool import SpooledBody
from foveal.utils.openai_client import OpenAIClient, ServerError
from foveal.utils.system import allow_many_files


class Client(OpenAIClient):
    def __init__(self, server: Server) -> None:
        allow_many_files()
        super().__init__(server.base_url, server.header, server.insecure)
        self._endpoint = server.endpoint

    async def send(self, body: SpooledBody, origin: float) -> Reply:
        """The reply's times count from `origin`, a `perf_counter`. A failure is a reply too."""
        reply = Reply(start=time.perf_counter() - origin)
        reader = StreamReader(reply)

        def take(received: bytes) -> None:
            reader.feed(received, time.perf_counter() - origin)

        try:
            await self.request(self._endpoint, take, body.pieces(), body.size)
            reader.close(time.perf_counter() - origin)
        except ServerError as error:
            reply.error = str(error)
        return reply
