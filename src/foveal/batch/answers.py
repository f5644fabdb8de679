"""Starts items in a fair order, and makes their rows, through the server's own endpoints."""

import json
import logging
import queue
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from foveal.batch.confidence import TOP_LOGPROBS, confidences
from foveal.batch.digests import digest
from foveal.batch.items import BatchItem, Template
from foveal.batch.options import BatchOptions
from foveal.batch.order import in_order
from foveal.batch.output import Row
from foveal.batch.parts import media_parts, text_in
from foveal.errors import EngineError, InputError, OverloadedError
from foveal.media.urls import Reach
from foveal.options import EngineOptions
from foveal.outputs import MediaReport
from foveal.pooling_params import PoolingParams
from foveal.prompts.modalities import IMAGE
from foveal.prompts.processor import Prompt
from foveal.protocols.bodies import ChatBody
from foveal.protocols.chat_completions.chat import Chat
from foveal.protocols.endpoint import Endpoint
from foveal.protocols.errors import APIError
from foveal.protocols.options import ProtocolOptions
from foveal.protocols.retrieval.body import EmbeddingBody
from foveal.protocols.retrieval.endpoint import Embeddings
from foveal.protocols.routes import CHAT, COMPLETIONS, EMBEDDINGS, ROUTES
from foveal.protocols.served import ServedModel
from foveal.sampling_params import StructuredOutputsParams
from foveal.serving.client import EngineClient, Stream
from foveal.serving.inbox import Event, output_of
from foveal.serving.pools import URLS
from foveal.utils import checks

logger = logging.getLogger("foveal")

CONSTRAINTS = {"response_format", "structured_outputs", "json_schema", "regex", "grammar"}
MAX_HELD_BYTES = 256 << 20  # Documents, and lines that carry their images, wait in memory.
HEALTH_SECONDS = 1


class _Running(NamedTuple):
    item: BatchItem
    endpoint: Endpoint
    events: list[Event]  # The last event of each of its prompts that has ended.


class Answerer:
    def __init__(
        self,
        client: EngineClient,
        asked: BatchOptions,
        engine: EngineOptions,
        protocol: ProtocolOptions,
        template: Template,
    ) -> None:
        self._template = template
        builder = client.builder
        self._served = ServedModel(client, protocol)
        self._asked = asked
        self._running: dict[str, _Running] = {}  # The keys are the ids of submissions.
        self._held = 0
        self._seed = engine.seed
        self._has_logprobs = not 0 <= engine.max_logprobs < TOP_LOGPROBS
        self._reach = Reach.of(engine)
        chosen = builder.sampling_defaults.keys() | asked.sampling.keys()
        self._greedy = {} if chosen & {"temperature", "top_p", "top_k"} else {"temperature": 0}
        if builder.pooling and (asked.sampling or asked.json_schema is not None):
            builder.require_generation()
        if asked.embedding:
            builder.checked(PoolingParams(**asked.embedding))
        if asked.json_schema is not None:  # A bad schema fails the job once, and not each item.
            builder.rules.grammars.matcher(StructuredOutputsParams(json=asked.json_schema), [])

    def rows(self, groups: Iterable[list[BatchItem]]) -> Generator[Row, None, None]:
        """Yields each row as it finishes. Raises only if the engine has stopped."""
        with self._served.client.stream() as stream:
            for item in in_order(groups):
                if item:
                    yield from self._start(item, stream)
                # Only one event is taken, or a slow reader would empty the window before a refill.
                for _ in range(min(1, stream.events.qsize()) if item else stream.events.qsize()):
                    yield from self._take(stream)
                while len(self._running) >= self._window or self._held > MAX_HELD_BYTES:
                    yield from self._take(stream)
            while self._running:
                yield from self._take(stream)

    @property
    def _window(self) -> int:
        """It is twice what the engine can run, so that the next images are ready in time."""
        return 2 * self._served.client.max_running

    def _start(self, item: BatchItem, stream: Stream) -> Iterator[Row]:
        """Yields a row only if the item is bad."""
        item.digest  # noqa: B018  (cached now, so that a later change to a file is noticed)
        try:
            if item.problem:
                raise InputError(item.problem)
            if item.request is not None:
                endpoint = self._request(item)
            else:
                endpoint = (
                    self._embed(item) if self._served.client.builder.pooling else self._ask(item)
                )
            item.preparation = stream.add(submissions := endpoint.submissions())
        except Exception as error:
            yield self._error_row(item, error)
        else:
            running = _Running(item, endpoint, [])
            self._running |= {submission.id: running for submission in submissions}
            self._held += item.size

    def _take(self, stream: Stream) -> Iterator[Row]:
        """Waits for one request to end, and yields a row if it was its item's last."""
        try:
            event = stream.take(HEALTH_SECONDS)
        except queue.Empty:
            self._served.client.check_health()  # A stalled engine finishes nothing.
            return
        item, endpoint, events = self._running.pop(event.request_id)
        events.append(event)
        if len(events) < len(endpoint.prepares):
            return
        self._held -= item.size
        item.preparation = None  # Its error would keep the pixels alive.
        try:
            outputs = [*map(output_of, events)]
            row = _row(item, 200, endpoint.reply(outputs), None, outputs[0].media)
        except OverloadedError:  # The job's own grammars are the load, and they will finish.
            yield from self._start(item, stream)
            return
        except Exception as error:
            row = self._error_row(item, endpoint.blamed(error))
        yield row

    def _error_row(self, item: BatchItem, error: Exception) -> Row:
        failure = failure_of(item, error, self._served.client)
        return _row(item, failure["code"], APIError.of(error).body, failure)

    def _request(self, item: BatchItem) -> Endpoint:
        request = item.request or {}
        checks.one_of("method", request.get("method", "POST"), ["POST"])
        checks.one_of("url", request.get("url"), ROUTES)
        route = ROUTES[request["url"]]
        self._refuse_prompts("a request")
        given = checks.mapping("body", request["body"])
        fields = {name: value for name, value in given.items() if value is not None}
        if route in (CHAT, COMPLETIONS):
            fields = self._with_defaults(item, fields)
        elif self._asked.sampling or self._asked.json_schema is not None:
            raise InputError("the job's sampling flags apply to chats and completions alone")
        elif not self._served.client.builder.pooling:
            fields.setdefault("seed", self._seed_of(item))
        if self._asked.embedding and route is not EMBEDDINGS:
            raise InputError("the job's --dimensions applies to embeddings alone")
        fields = self._asked.embedding | fields
        try:
            text = json.dumps(fields).encode()
        except TypeError as error:
            raise InputError(f"its body must be JSON: {error}") from error
        body = route.body.parse(text)
        self._served.require_model(body.model)
        if (endpoint := route.endpoint(self._served, body, item.id)).is_streamed:
            raise APIError("a batch cannot stream", "stream")
        return endpoint

    def _ask(self, item: BatchItem) -> Endpoint:
        body = ChatBody.of(self._greedy | self._with_defaults(item, {"messages": []}))
        if self._asked.json_schema is not None and self._has_logprobs:
            body.logprobs, body.top_logprobs = True, TOP_LOGPROBS
        asked = self._template.filled(self._asked.prompt, item.columns)
        text = "\n\n".join(filter(None, (asked, item.prompt)))
        if item.messages is None and not text and self._asked.prompt != "":
            raise InputError("it has no prompt, and neither has the job")
        body.messages = self._messages(item, text)
        return self._with_media(Chat(self._served, body, item.id), item, body.messages)

    def _embed(self, item: BatchItem) -> Endpoint:
        """The job's prompt is a prefix here, such as E5's "passage: "."""
        text = self._template.filled(self._asked.prompt, item.columns) + (item.prompt or "")
        if len(item.media) == 1 and (read := text_in(item.media[0][1])) is not None:
            item, text = replace(item, media=[]), text + read
        body = EmbeddingBody.of(self._asked.embedding)
        if item.messages is None and not item.media and not self._asked.system_prompt:
            body.input = text
        else:
            body.messages = self._messages(item, text)
        return self._with_media(Embeddings(self._served, body, item.id), item, body.messages)

    def _messages(self, item: BatchItem, text: str) -> list[Any]:
        if item.messages is not None:
            self._refuse_prompts("messages")
            return checks.items("messages", item.messages)  # They may not be JSON.
        system = self._template.filled(self._asked.system_prompt, item.columns)
        content = [{"type": "text", "text": text}] if text else []
        opening = [{"role": "system", "content": system}] if system else []
        return [*opening, {"role": "user", "content": content}]

    def _with_media(self, endpoint: Endpoint, item: BatchItem, messages: list[Any]) -> Endpoint:
        """Has the item's files read into its last message, on the thread that prepares it."""
        [prepare] = endpoint.prepares

        def read_and_prepare() -> Prompt:
            messages[-1]["content"][:0] = media_parts(item, self._reach)
            return prepare()

        if item.media:
            has_url = any(isinstance(source, str) for _, source in item.media)
            endpoint.prepares, endpoint.pool = [read_and_prepare], URLS if has_url else IMAGE.pool
        return endpoint

    def _refuse_prompts(self, what: str) -> None:
        if self._asked.prompt or self._asked.system_prompt:
            raise InputError(f"it has {what} of its own, with no place for the job's prompt")

    def _with_defaults(self, item: BatchItem, fields: dict[str, Any]) -> dict[str, Any]:
        defaults = self._asked.sampling
        defaults["seed"] = self._seed_of(item)
        if self._asked.json_schema is not None and not fields.keys() & CONSTRAINTS:
            defaults["structured_outputs"] = {"json": self._asked.json_schema}
        return defaults | fields

    def _seed_of(self, item: BatchItem) -> int:
        """The seed follows from the id, so neither the order nor a stop changes an answer."""
        return int(digest([self._seed, item.id]), 16) >> 1


def failure_of(item: BatchItem, error: Exception, client: EngineClient) -> dict[str, Any]:
    """What an error row says. It raises if the engine has stopped, which is no item's fault."""
    api_error = APIError.of(error)
    if api_error.status >= 500:
        client.check_health()
        if not isinstance(error, APIError | EngineError):
            logger.error("the item %a failed", item.id, exc_info=error)
    return {"code": api_error.status, "message": f"{item.place}: {api_error}"}


def _row(
    item: BatchItem,
    status: int,
    body: dict[str, Any],
    error: dict[str, Any] | None,
    media: Sequence[MediaReport] = (),
) -> Row:
    row: Row = {}
    if item.request is not None:
        body = json.loads(json.dumps(body))  # Tuples become lists, as in the stored row.
        response = {"status_code": status, "request_id": item.id, "body": body}
        row |= {"custom_id": item.id, "response": response, "error": error}
    elif error:
        row["error"] = error
    elif "data" in body:
        row["embedding"] = body["data"][0]["embedding"]
        row["usage"] = {"prompt_tokens": body["usage"]["prompt_tokens"]}
    else:
        [choice], usage = body["choices"], body["usage"]
        row["text"] = choice["message"]["content"] or ""
        logprobs = choice.get("logprobs")
        if logprobs and (confidence := confidences(row["text"], logprobs["content"])) is not None:
            row["confidence"] = confidence
        if reasoning := choice["message"]["reasoning"]:
            row["reasoning"] = reasoning
        row["finish_reason"] = choice["finish_reason"]
        row["usage"] = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    if frames := sum(report.omitted_frames for report in media):
        row["omitted_frames"] = frames
    if any(report.omitted_audio for report in media):
        row["omitted_audio"] = True
    return item.row(row)
