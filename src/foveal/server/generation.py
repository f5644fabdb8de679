"""What the two generating routes share: running their requests, and the frame around choices."""

import itertools
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, ClassVar

from foveal.engine.service import Service, Ticket
from foveal.errors import InputError
from foveal.outputs import CompletionOutput, RequestOutput
from foveal.prompts.processor import Prompt
from foveal.sampling_params import SamplingParams
from foveal.server.bodies import Generation, StreamOptions
from foveal.server.calls import call_format
from foveal.server.errors import Refusal
from foveal.server.logprobs import LogprobWriter
from foveal.server.options import ServerOptions
from foveal.server.transport import Wire

logger = logging.getLogger("foveal")


class Served:
    """The model, as the routes see it."""

    def __init__(self, service: Service, options: ServerOptions) -> None:
        self.service = service
        self.options = options
        self.names = options.served_model_name or [service.model]
        self.calls = call_format(service.intake.prompts.tokenizer, options.tool_call_parser)

    def require_model(self, name: str | None) -> None:
        if name and name not in self.names:
            problem = f"the model {name[:200]!r} does not exist; this server has {self.names[0]!r}"
            raise Refusal(problem, "model", 404)


class Route(ABC):
    """One request. A whole reply is made by the same code as a chunk, from one large delta."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    _numbers = itertools.count()

    # A subclass sets these.
    prepares: Sequence[Callable[[], Prompt]]
    params: SamplingParams
    constraint_field: str | None = None
    has_media = False

    def __init__(self, served: Served, body: Generation, request_id: str | None) -> None:
        if body.stream_options and not body.stream:
            raise Refusal("stream_options needs stream", "stream_options")
        self._served = served
        self._body = body
        self._id = f"{self.ID_PREFIX}-{request_id or body.request_id or uuid.uuid4().hex}"
        self._created = int(time.time())
        self._seen: dict[int, RequestOutput] = {}  # The latest output of each prompt.
        self.tokenizer = served.service.intake.prompts.tokenizer
        self.logprobs = LogprobWriter(self.tokenizer, body.return_tokens_as_token_ids)

    @abstractmethod
    def choice(self, index: int, output: RequestOutput, delta: CompletionOutput) -> list[Any]:
        """The entries of `choices` that a delta makes. In a stream, each gets its own chunk."""

    def about_prompt(self, output: RequestOutput) -> dict[str, Any]:
        """Further fields for a reply, or for the first chunk."""
        return {}

    def completion_tokens(self, output: RequestOutput) -> int:
        return output.metrics.num_generation_tokens

    async def respond(self, wire: Wire) -> None:
        if self._body.stream:
            async with self._running() as outputs:
                await wire.stream(self._chunks(outputs))
        else:
            await wire.reply(await self.reply())

    async def reply(self) -> dict[str, Any]:
        """Of a request that does not stream."""
        async with self._running() as outputs:
            finals = [output async for output in outputs]
        return self._whole(finals)

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[AsyncIterator[RequestOutput]]:
        number, body = next(self._numbers), self._body
        tickets = [
            Ticket(f"{number}-{place}", prepare, self.params, body.priority, self.has_media)
            for place, prepare in enumerate(self.prepares)
        ]
        if self._served.options.enable_log_requests:
            logger.info("request %a: %a", self._id, self.params)
        async with AsyncExitStack() as stack:
            try:
                outputs = await stack.enter_async_context(self._served.service.start(tickets))
            except InputError as error:
                if error.param == "structured_outputs":
                    raise Refusal(
                        f"{self.constraint_field}: {error}", self.constraint_field
                    ) from None
                raise
            yield outputs

    def _whole(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        choices = [choice for output in outputs for choice in self._choices(output)]
        choices.sort(key=lambda choice: choice["index"])
        return self._frame(self.OBJECT, choices, with_usage=True) | self.about_prompt(outputs[0])

    async def _chunks(self, outputs: AsyncIterator[RequestOutput]) -> AsyncIterator[Any]:
        asked = self._body.stream_options or StreamOptions()
        counts_always = bool(asked.include_usage and asked.continuous_usage_stats)
        is_first = True
        async for output in outputs:
            for choice in self._choices(output):
                chunk = self._frame(self.CHUNK_OBJECT, [choice], counts_always)
                if asked.include_usage:  # OpenAI's chunks have the key, with null until the last.
                    chunk.setdefault("usage", None)
                yield chunk | self.about_prompt(output) if is_first else chunk
                is_first = False
        if asked.include_usage:
            yield self._frame(self.CHUNK_OBJECT, [], with_usage=True)

    def _choices(self, output: RequestOutput) -> list[Any]:
        place = int(output.request_id.rpartition("-")[2])
        self._seen[place] = output
        choices = []
        for delta in output.outputs:
            if delta.finish_reason == "error":
                raise self._no_token()
            choices += self.choice(place * self.params.n + delta.index, output, delta)
        return choices

    def _no_token(self) -> Refusal:
        rules = ("allowed_token_ids", "bad_words")
        field = self.constraint_field or next((r for r in rules if getattr(self.params, r)), None)
        if field:
            return Refusal(f"{field} left no token to choose, or grew too complex to follow", field)
        return Refusal("the model's logits are not finite", status=500)

    def _frame(self, kind: str, choices: list[Any], with_usage: bool) -> dict[str, Any]:
        frame = {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._body.model or self._served.names[0],
            "choices": choices,
        }
        return frame | {"usage": self._usage()} if with_usage else frame

    def _usage(self) -> dict[str, Any]:
        outputs = self._seen.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        completion = sum(map(self.completion_tokens, outputs))
        cached = {"cached_tokens": sum(output.num_cached_tokens for output in outputs)}
        is_detailed = self._served.options.enable_prompt_tokens_details
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": cached if is_detailed else None,
        }
