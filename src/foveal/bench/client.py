"""The requests that `bench serve` makes."""

import json
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from foveal.bench.options import Server
from foveal.errors import FovealError
from foveal.utils.openai_client import ChunkReader, OpenAIClient, ServerError
from foveal.utils.system import allow_many_files, read_at

PIECE_BYTES = 64 << 10


@dataclass
class Reply:
    """Times are in seconds, from the start of the run."""

    start: float
    queue_time: float = 0.0  # The time from when the request was due until it was sent.
    chunk_times: list[float] = field(default_factory=list)
    text: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    error: str = ""

    @property
    def ttft(self) -> float:
        return self.chunk_times[0] - self.start if self.chunk_times else 0.0

    @property
    def e2el(self) -> float:
        return self.chunk_times[-1] - self.start if self.chunk_times else 0.0

    @property
    def tpot(self) -> float:
        return (self.e2el - self.ttft) / (self.output_tokens - 1) if self.output_tokens > 1 else 0.0

    @property
    def itls(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunk_times)]


class SpooledBody(NamedTuple):
    """It is made before the clock starts, and waits on disk until it is sent."""

    descriptor: int
    offset: int
    size: int

    async def pieces(self) -> AsyncIterator[bytes]:
        """The pieces are small, so that a thousand uploads at once need little memory."""
        end = self.offset + self.size
        for start in range(self.offset, end, PIECE_BYTES):
            yield read_at(self.descriptor, min(PIECE_BYTES, end - start), start)


@contextmanager
def spooled(requests: Iterable[dict[str, Any]]) -> Iterator[list[SpooledBody]]:
    with tempfile.TemporaryFile(buffering=0) as file:
        bodies = []
        for request in requests:
            rest = memoryview(json.dumps(request).encode())
            bodies.append(SpooledBody(file.fileno(), file.tell(), len(rest)))
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError as error:
                raise FovealError(
                    f"the requests cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room"
                ) from error
        yield bodies


class Client(OpenAIClient):
    def __init__(self, server: Server) -> None:
        allow_many_files()
        super().__init__(server.base_url, server.header, server.insecure)
        self._endpoint = server.endpoint

    async def send(self, body: SpooledBody, origin: float) -> Reply:
        """The reply's times count from `origin`, a `perf_counter`. A failure is a reply too."""
        reply = Reply(start=time.perf_counter() - origin)
        texts = []

        def take(thought: str, text: str) -> None:
            reply.chunk_times.append(time.perf_counter() - origin)
            texts.append(thought + text)

        chunks = ChunkReader(take)
        try:
            await self.request(self._endpoint, chunks.feed, body.pieces(), body.size)
            chunks.close()
            if chunks.finish_reason in ("error", "abort"):
                raise ServerError(f"the finish_reason is {chunks.finish_reason}")
            reply.text, (reply.input_tokens, reply.output_tokens) = "".join(texts), chunks.usage
        except ServerError as error:
            reply.error = str(error)
        return reply
