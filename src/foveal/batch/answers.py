"""From an item to its row, through the server's own routes."""

import asyncio
import json
import logging
from functools import partial
from typing import Any, TypeVar

from foveal.batch.digests import digest
from foveal.batch.items import BatchItem
from foveal.batch.options import BatchOptions
from foveal.batch.output import Row
from foveal.batch.parts import media_part
from foveal.errors import EngineError, InputError, OverloadedError
from foveal.media.urls import Reach
from foveal.options import EngineOptions
from foveal.protocols.bodies import ChatBody, CompletionBody, Generation
from foveal.protocols.chat import Chat
from foveal.protocols.completions import Completions
from foveal.protocols.endpoint import ServedModel
from foveal.protocols.errors import RETRY_SECONDS, APIError
from foveal.server.options import ServerOptions
from foveal.serving.client import EngineClient
from foveal.structured_outputs import StructuredOutputsParams
from foveal.utils import checks

logger = logging.getLogger("foveal")

B = TypeVar("B", bound=Generation)

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONSTRAINTS = {
    *("response_format", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
}


class Answerer:
    def __init__(
        self,
        client: EngineClient,
        asked: BatchOptions,
        engine: EngineOptions,
        server: ServerOptions,
    ) -> None:
        builder = client.builder
        self._served = ServedModel(client, server)
        self._asked = asked
        self._seed = engine.seed
        self._reach = Reach.of(engine)
        chosen = builder.sampling_defaults.keys() | asked.sampling.keys()
        self._greedy = {} if chosen & {"temperature", "top_p", "top_k"} else {"temperature": 0}
        if asked.json_schema is not None:  # Once, rather than in an error row for each item.
            builder.rules.grammars.matcher(StructuredOutputsParams(json=asked.json_schema), [])

    async def row(self, item: BatchItem) -> Row:
        """Raises only if the engine has stopped, which is no fault of the item's."""
        item.digest  # noqa: B018  (now, so that a file which changes later counts as changed)
        try:
            if item.problem:
                raise InputError(item.problem)
            reply = await self._reply(item)
        except Exception as error:
            refusal = APIError.of(error)
            if refusal.status >= 500:
                self._served.client.check_health()
                if not isinstance(error, APIError | EngineError):
                    logger.exception("the item %a failed", item.id)
            failure = {"code": refusal.status, "message": f"{item.place}: {refusal}"}
            return _row(item, refusal.status, refusal.body, failure)
        return _row(item, 200, reply, None)

    async def _reply(self, item: BatchItem) -> dict[str, Any]:
        while True:
            try:
                return await (self._ask(item) if item.request is None else self._request(item))
            except OverloadedError:  # The job's other items are the load, and they will finish.
                await asyncio.sleep(RETRY_SECONDS)

    async def _request(self, item: BatchItem) -> dict[str, Any]:
        request = item.request or {}
        checks.one_of("method", request.get("method", "POST"), ["POST"])
        checks.one_of("url", request.get("url"), [CHAT, COMPLETIONS])
        self._refuse_prompts("a request")
        given = checks.mapping("body", request["body"])
        fields = self._with_defaults(item, {k: v for k, v in given.items() if v is not None})
        try:
            text = json.dumps(fields).encode()
        except TypeError as error:
            raise InputError(f"its body must be JSON: {error}") from error
        if request["url"] == CHAT:
            return await Chat(self._served, self._parsed(ChatBody, text), item.id).reply(dict)
        return await Completions(self._served, self._parsed(CompletionBody, text), item.id).reply(
            dict
        )

    def _parsed(self, kind: type[B], text: bytes) -> B:
        body = kind.parse(text)
        self._served.require_model(body.model)
        if body.stream:
            raise APIError("a batch cannot stream", "stream")
        return body

    async def _ask(self, item: BatchItem) -> dict[str, Any]:
        fields = self._greedy | self._with_defaults(item, {"messages": []})
        body = ChatBody.parse(json.dumps(fields).encode())
        body.messages = await self._messages(item)  # They may hold what JSON cannot.
        return await Chat(self._served, body, item.id).reply(dict)

    async def _messages(self, item: BatchItem) -> Any:
        if item.messages is not None:
            self._refuse_prompts("messages")
            return checks.items("messages", item.messages)
        text = "\n\n".join(filter(None, (self._asked.prompt, item.prompt)))
        if not text:
            raise InputError("it has no prompt, and neither has the job")
        aside = self._served.client.aside
        parts = [await aside("images", partial(media_part, *m, self._reach)) for m in item.media]
        system = self._asked.system_prompt
        opening = [{"role": "system", "content": system}] if system else []
        return [*opening, {"role": "user", "content": [*parts, {"type": "text", "text": text}]}]

    def _refuse_prompts(self, what: str) -> None:
        if self._asked.prompt or self._asked.system_prompt:
            raise InputError(f"it has {what} of its own, with no place for the job's prompt")

    def _with_defaults(self, item: BatchItem, fields: dict[str, Any]) -> dict[str, Any]:
        defaults = self._asked.sampling
        # By id, so that an answer does not depend on the order, or on where a job was stopped.
        defaults["seed"] = int(digest([self._seed, item.id]), 16) >> 1
        if self._asked.json_schema is not None and not fields.keys() & CONSTRAINTS:
            defaults["structured_outputs"] = {"json": self._asked.json_schema}
        return defaults | fields


def _row(item: BatchItem, status: int, body: dict[str, Any], error: dict[str, Any] | None) -> Row:
    row: Row = {"id": item.id}
    if item.request is not None:
        body = json.loads(json.dumps(body))  # Without tuples, so that it equals the stored row.
        response = {"status_code": status, "request_id": item.id, "body": body}
        row |= {"custom_id": item.id, "response": response, "error": error}
    elif error:
        row["error"] = error
    else:
        [choice], usage = body["choices"], body["usage"]
        row["text"] = choice["message"]["content"] or ""
        if reasoning := choice["message"]["reasoning"]:
            row["reasoning"] = reasoning
        row["finish_reason"] = choice["finish_reason"]
        row["usage"] = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    if item.metadata:
        row["metadata"] = item.metadata
    return row | {"digest": item.digest}
