"""/v1/responses and /v1/responses/input_tokens"""

import itertools
import uuid
from typing import Any

from pydantic_core import from_json, to_json

from foveal.errors import InputError
from foveal.protocols.blocks import Block, Blocks, Events
from foveal.protocols.errors import APIError
from foveal.protocols.responses.body import Reference, ResponsesBody, custom_input
from foveal.protocols.responses.store import Stored, Turn
from foveal.protocols.served import ServedModel

ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
ECHOED = {
    *("instructions", "previous_response_id", "max_output_tokens", "metadata", "truncation"),
    *("parallel_tool_calls", "store", "reasoning", "top_logprobs"),
}
# A chat's fields, by the names that they have here.
FIELDS = {
    "messages": "input",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
    "reasoning_effort": "reasoning.effort",
    "max_tokens": "max_output_tokens",
}


class Responses(Blocks):
    def __init__(self, served: ServedModel, asked: ResponsesBody, request_id: str | None) -> None:
        self._served, self._asked, previous = served, asked, asked.previous_response_id
        self._previous = self._stored(previous, "previous_response_id") if previous else None
        earlier = self._previous.conversation() if self._previous else []
        self._input = [self._referred(i) if isinstance(i, Reference) else i for i in asked.input]
        items = [*(item for turn in earlier for item in _items_of(turn)), *self._input]
        self._toolbox = asked.toolbox(items)
        try:
            super().__init__(served, asked.for_chat(items, self._toolbox))
        except (APIError, InputError) as error:
            raise _renamed(error) from None
        # Whoever knows the id can read the conversation, so no client chooses it.
        self._key = uuid.uuid4().hex
        self.id, self._sequence = f"resp_{self._key}", itertools.count()
        self._has_begun = False

    def blamed(self, error: Exception) -> Exception:
        return _renamed(super().blamed(error))

    def count(self) -> dict[str, Any]:
        return {"object": "response.input_tokens"} | super().count()

    def started(self) -> Events:
        return iter(()) if self._has_begun else self.keep_alive()

    def keep_alive(self) -> Events:
        if not self._has_begun:
            self._has_begun = True
            yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def opened(self, block: Block) -> Events:
        item: dict[str, Any] = self._item(block, "in_progress") | (
            {} if block.kind == "call" else {self._field(block): []}
        )
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, f"{self._names(block)[0]}.added", part=self._part(block))

    def grew(self, block: Block, text: str, logprobs: list[Any]) -> Events:
        scores = {"logprobs": logprobs} if block.kind == "text" else {}
        if not self._is_custom(block):  # Its input is sent whole, once it is out of its JSON.
            yield self._about(block, f"{self._names(block)[1]}.delta", delta=text, **scores)

    def closed(self, block: Block) -> Events:
        part, text = self._names(block)
        if self._is_custom(block):
            yield self._about(block, "custom_tool_call_input.delta", delta=custom_input(block.text))
            yield self._about(block, "custom_tool_call_input.done", input=custom_input(block.text))
        elif block.kind == "call":
            name = self._call(block)["name"]
            yield self._about(block, f"{text}.done", name=name, arguments=block.text)
        else:
            scores = {"logprobs": block.logprobs} if block.kind == "text" else {}
            yield self._about(block, f"{text}.done", text=block.text, **scores)
            yield self._about(block, f"{part}.done", part=self._part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def ended(self) -> Events:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failure(self, error: APIError) -> dict[str, Any]:
        """OpenAI's client raises for an event with `error`, and others read the outer fields."""
        fields: dict[str, Any] = error.body["error"] | {
            "type": "error",
            "code": error.body["error"]["type"],
        }
        return fields | error.body | {"sequence_number": next(self._sequence)}

    def whole(self) -> dict[str, Any]:
        response = self._response("incomplete" if self._is_cut else "completed")
        response |= {"output": [*map(self._item, self.blocks)], "usage": self._counts()}
        response |= self.media
        if self._is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if response["store"]:
            turn = Turn(to_json([*self._input, *response["output"]]), self._previous)
            stored, served = Stored(to_json(response), turn), self._served
            response["store"] = served.responses.add(served.owner, self.id, stored)
        return response

    @property
    def _is_cut(self) -> bool:
        return self.end["finish_reason"] in ("length", "repetition")

    def _response(self, status: str) -> dict[str, Any]:
        asked, choice = self._asked, self._asked.tool_choice
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **asked.model_dump(include=ECHOED),
            "tools": [tool.echoed() for tool in asked.tools if not tool.is_hosted],
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_unset=True),
            "text": {"format": {"type": "text"}} | asked.text.model_dump(exclude_none=True),
            "temperature": self.params.temperature,
            "top_p": self.params.top_p,
        }

    def _counts(self) -> dict[str, Any]:
        usage = self.usage()
        thought = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        thinking = min(len(self.tokenizer.encode(thought, False)), usage["completion_tokens"])
        cached = usage["prompt_tokens_details"] or {"cached_tokens": 0}
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": cached | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": thinking},
            "total_tokens": usage["total_tokens"],
        }

    def _item(self, block: Block, status: str | None = None) -> dict[str, Any]:
        is_cut = self._is_cut and block is self.blocks[-1]
        item = {
            "id": self._item_id(block),
            "status": status or ("incomplete" if is_cut else "completed"),
        }
        if block.kind == "call":
            return item | self._call(block)
        kind = (
            {"type": "message", "role": "assistant"}
            if block.kind == "text"
            else {"type": "reasoning", "summary": []}
        )
        return {**kind, **item, self._field(block): [self._part(block)]}

    def _is_custom(self, block: Block) -> bool:
        offered = self._toolbox.offered.get(block.name)
        return offered is not None and offered.tool.type == "custom"

    def _call(self, block: Block) -> dict[str, Any]:
        """A name that the model has made up stays as it is, for the client to answer."""
        call = {"type": "function_call", "call_id": block.call_id, "name": block.name}
        if (offered := self._toolbox.offered.get(block.name)) and offered.namespace:
            call |= {"name": offered.tool.name, "namespace": offered.namespace.name}
        if self._is_custom(block):
            return call | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return call | {"arguments": block.text}

    def _stored(self, id_: str, param: str) -> Turn:
        return self._served.responses.get(self._served.owner, id_, param).turn

    def _item_id(self, block: Block) -> str:
        return f"{ITEM_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _referred(self, reference: Reference) -> Any:
        """An item's id has its response's in it."""
        key = reference.id.partition("_")[2].partition("_")[0]
        items = _items_of(self._stored(f"resp_{key}", "input"))
        if found := [item for item in items if getattr(item, "id", None) == reference.id]:
            return found[-1]
        raise APIError(f"there is no item {reference.id[:200]!r}", "input", 404)

    def _field(self, block: Block) -> str:
        """A client that asks for a summary shows nothing else, so it gets the thought there."""
        return (
            "summary" if block.kind == "reasoning" and self._asked.reasoning.summary else "content"
        )

    def _names(self, block: Block) -> tuple[str, str]:
        """The names of the events about a block's part, and about its text."""
        if self._field(block) == "summary":
            return "reasoning_summary_part", "reasoning_summary_text"
        texts = {
            "reasoning": "reasoning_text",
            "text": "output_text",
            "call": "function_call_arguments",
        }
        return "content_part", texts[block.kind]

    def _part(self, block: Block) -> dict[str, Any]:
        kind = "summary_text" if self._field(block) == "summary" else self._names(block)[1]
        more = {"annotations": [], "logprobs": [*block.logprobs]} if block.kind == "text" else {}
        return {"type": kind, "text": block.text, **more}

    def _about(self, block: Block, name: str, /, **fields: Any) -> dict[str, Any]:
        place = {} if block.kind == "call" else {f"{self._field(block)}_index": 0}
        return self._event(
            name, item_id=self._item_id(block), output_index=block.index, **place, **fields
        )

    def _event(self, name: str, /, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence), **fields}


def _items_of(turn: Turn) -> list[Any]:
    return [*ResponsesBody.of({"input": from_json(turn.items)}).input]


def _renamed(error: Exception) -> Exception:
    if not (isinstance(error, APIError | InputError) and error.param in FIELDS):
        return error
    name, message = FIELDS[error.param], str(error)
    is_leading = message.startswith(error.param)
    return APIError(name + message.removeprefix(error.param) if is_leading else message, name)
