"""A streamed reply: when its chunks came, and what they said."""

from dataclasses import dataclass, field
from itertools import pairwise

from foveal.utils.openai_client import ChunkReader, ServerError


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


class StreamReader:
    """Fills in a reply from the bytes of its stream, as they come."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._chunks, self._now = reply, ChunkReader(self._take), 0.0
        self._texts: list[str] = []

    def feed(self, received: bytes, now: float) -> None:
        self._now = now
        self._chunks.feed(received)

    def close(self, now: float) -> None:
        self._now = now
        self._chunks.close()
        self._reply.text = "".join(self._texts)
        self._reply.input_tokens, self._reply.output_tokens = self._chunks.usage

    def _take(self, thought: str, text: str) -> None:
        self._reply.chunk_times.append(self._now)
        self._texts.append(thought + text)
        if (reason := self._chunks.finish_reason) in ("error", "abort"):
            raise ServerError(f"the finish_reason is {reason}")
