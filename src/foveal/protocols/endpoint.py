"""One request of any protocol: from its body to submissions, and from outputs to its reply."""

import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from foveal.outputs import RequestOutput
from foveal.prompts.processor import Prompt
from foveal.protocols.bodies import Queued
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.requests.builder import Params
from foveal.serving.client import Submission
from foveal.serving.pools import Pool


class Framing(NamedTuple):
    """How a stream's events are written."""

    media_type: str
    event: str  # Its `data` is the JSON, and its `kind` is the field `type`.
    end: str
    filler: str  # What a client passes over, to break a silence.


DATA_EVENTS = Framing(
    "text/event-stream; charset=utf-8", "data: {data}\n\n", "data: [DONE]\n\n", ": keep-alive\n\n"
)
NAMED_EVENTS = DATA_EVENTS._replace(event="event: {kind}\ndata: {data}\n\n", end="")
JSON_LINES = Framing("application/x-ndjson", "{data}\n", "", " ")


class Streamed:
    """What the server must know of a stream, beside its events."""

    FRAMING: ClassVar[Framing] = DATA_EVENTS

    def keep_alive(self) -> Iterable[dict[str, Any]]:
        """The events that tell a client to go on waiting, if the protocol has any."""
        return ()

    def failure(self, error: APIError) -> dict[str, Any]:
        """The event that ends a stream which has failed."""
        return error.body


class Endpoint(Streamed, ABC):
    ID_PREFIX: ClassVar[str]
    _numbers = itertools.count()

    # A subclass sets these.
    prepares: Sequence[Callable[[], Prompt]]
    params: Params
    pool: Pool = "text"
    is_streamed = False

    def __init__(self, served: ServedModel, body: Queued, request_id: str | None) -> None:
        self._served = served
        self.body, body.cache_salt = body, served.own_salt(body.cache_salt)
        self._lora = served.lora
        self.model = body.model or served.names[0]
        self.id = f"{self.ID_PREFIX}-{request_id or body.request_id or uuid.uuid4().hex}"
        self.created = int(time.time())

    def submissions(self) -> list[Submission]:
        """Returns a submission for each prompt. Its id ends in the prompt's index."""
        number, priority = next(self._numbers), self.body.priority
        return [
            Submission(f"{number}-{place}", prepare, self.params, priority, self.pool, self._lora)
            for place, prepare in enumerate(self.prepares)
        ]

    @abstractmethod
    def reply(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        """`outputs` are the prompts' last ones, in the order in which they came."""

    def chunks(self, output: RequestOutput) -> Iterable[dict[str, Any]]:
        """The events of a stream for one output."""
        return ()

    def last_chunks(self) -> Iterable[dict[str, Any]]:
        return ()

    def blamed(self, error: Exception) -> Exception:
        """May reword an error to name the field that the client sent."""
        return error


def place_of(output: RequestOutput) -> int:
    """The index of an output's prompt in its request."""
    return int(output.request_id.rpartition("-")[2])
