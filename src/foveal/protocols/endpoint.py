"""One request of any protocol: from its body to submissions, and from outputs to its reply."""

import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from foveal.outputs import RequestOutput
from foveal.prompts.processor import Prompt
from foveal.protocols.bodies import Queued
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.requests.builder import Params
from foveal.serving.client import Submission
from foveal.serving.pools import Pool


class Endpoint(ABC):
    ID_PREFIX: ClassVar[str]
    # Whether a stream names each event by its `type`. Otherwise it ends with `[DONE]`.
    NAMES_EVENTS: ClassVar[bool] = False
    _numbers = itertools.count()

    # A subclass sets these.
    prepares: Sequence[Callable[[], Prompt]]
    params: Params
    pool: Pool = "text"
    is_streamed = False

    def __init__(self, served: ServedModel, body: Queued, request_id: str | None) -> None:
        self._served = served
        self.body, body.cache_salt = body, served.own_salt(body.cache_salt)
        self._lora = served.adapters.get(body.model or "")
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

    def keep_alive(self) -> Iterable[dict[str, Any]]:
        """The events that tell a client to go on waiting, if the protocol has any."""
        return ()

    def failure(self, error: APIError) -> dict[str, Any]:
        """The event that ends a stream which has failed."""
        return error.body

    def blamed(self, error: Exception) -> Exception:
        """May reword an error to name the field that the client sent."""
        return error


def place_of(output: RequestOutput) -> int:
    """The index of an output's prompt in its request."""
    return int(output.request_id.rpartition("-")[2])
