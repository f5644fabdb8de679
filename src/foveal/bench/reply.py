"""A streamed reply: when its chunks came, and what they said."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

MAX_CAUSE_LENGTH = 300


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


class StreamError(Exception):
    """The server's reply is, or reports, a failure."""


class StreamReader:
    """Fills in a reply from server-sent events, wherever the network has cut them."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._partial_line = b""
        self._texts: list[str] = []
        self._error_follows = False
        self._finished = False

    def feed(self, received: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + received).split(b"\n")
        for line in filter(None, lines):
            name, _, value = line.partition(b":")
            value = value.strip()
            if name == b"error" or (name == b"data" and self._error_follows):
                raise StreamError(f"the stream reported an error: {error_message(value)}")
            if name == b"event":
                self._error_follows = value == b"error"
            elif name == b"data" and value == b"[DONE]":
                self._finished = True
            elif name == b"data" and value:
                try:
                    self._take(value, now)
                except (ValueError, TypeError, LookupError, AttributeError):
                    raise StreamError(f"a chunk is malformed: {error_message(value)}") from None

    def close(self, now: float) -> None:
        self.feed(b"\n", now)
        if not self._reply.chunk_times:
            raise StreamError("the reply is not a stream of chunks with choices")
        if not self._finished:
            raise StreamError("the stream ended before its finish_reason")
        self._reply.text = "".join(self._texts)

    def _take(self, event: bytes, now: float) -> None:
        chunk = json.loads(event.decode(errors="replace"))
        if chunk.get("error") or chunk.get("object") == "error":
            raise StreamError(f"the stream reported an error: {error_message(event)}")
        if choices := chunk.get("choices"):
            self._reply.chunk_times.append(now)
            self._texts.append(_text(choices[0]))
            if reason := choices[0].get("finish_reason"):
                if reason in ("error", "abort"):
                    raise StreamError(f"the finish_reason is {reason}")
                self._finished = True
        if usage := chunk.get("usage"):
            self._reply.input_tokens = int(usage.get("prompt_tokens") or 0)
            self._reply.output_tokens = int(usage.get("completion_tokens") or 0)


def error_message(body: bytes) -> str:
    """The message of an error in any of the usual shapes, or else the body itself."""
    text = body.decode(errors="replace")
    try:
        error = json.loads(text)
    except ValueError:
        return text
    for key in ("error", "message", "detail"):
        if isinstance(error, dict):
            error = error.get(key) or error
    return error if isinstance(error, str) else text


def printable(text: str) -> str:
    """Makes the text one short line that cannot drive the terminal."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:MAX_CAUSE_LENGTH]


def _text(choice: dict[str, Any]) -> str:
    delta = choice.get("delta") or {}
    thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
    return f"{thought}{delta.get('content') or choice.get('text') or ''}"
