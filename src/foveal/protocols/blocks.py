"""What Responses and Messages share: each is a chat whose answer is told as a list of blocks."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from foveal.outputs import RequestOutput
from foveal.protocols.bodies import ChatBody, Envelope
from foveal.protocols.chat_completions.chat import Chat
from foveal.protocols.chat_completions.choices import Choice
from foveal.protocols.conversations import prepare_chat
from foveal.protocols.endpoint import NAMED_EVENTS
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel

Kind: TypeAlias = Literal["reasoning", "text", "call"]
Events: TypeAlias = Iterator[dict[str, Any]]


@dataclass
class Block:
    index: int
    kind: Kind
    name: str = ""  # A call has this, its id, and its arguments as its text.
    call_id: str = ""
    text: str = ""
    logprobs: list[Any] = field(default_factory=list)


def as_chat(body: Envelope, fields: Mapping[str, Any]) -> ChatBody:
    """A field that the protocol itself does not know is a chat's, such as `top_k` or `seed`."""
    own = {name: value for name, value in fields.items() if value is not None}
    others = body.model_extra or {}
    if twice := own.keys() & others.keys():
        raise APIError(f"this route has no field {min(twice)}")
    chat = ChatBody.of({"model": body.model, **own, **others})
    if chat.n not in (None, 1):
        raise APIError("n must be 1 on this route", "n")
    return chat


def function_tool(name: str, description: str | None, schema: object, strict: bool | None) -> Any:
    """Templates print this, so it has the keys that a chat's client sends, in their order."""
    fields = {
        "name": name,
        "description": description,
        "parameters": schema,
        "strict": strict or None,
    }
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def tool_call(id_: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


class Blocks(Chat):
    """Retells a chat's chunks as events. A whole reply is what those events would add up to."""

    FRAMING = NAMED_EVENTS

    def __init__(self, served: ServedModel, body: ChatBody) -> None:
        super().__init__(served, body, None)
        self.blocks: list[Block] = []
        self.end: Choice = {}  # The chat's latest choice, which at last has the reasons.
        self.media: dict[str, Any] = {}  # The chat's field of that name, if it has any.
        self._logprobs: list[Any] = []  # These wait for the next text.

    @abstractmethod
    def started(self) -> Events: ...

    @abstractmethod
    def opened(self, block: Block) -> Events: ...

    @abstractmethod
    def grew(self, block: Block, text: str, logprobs: list[Any]) -> Events: ...

    @abstractmethod
    def closed(self, block: Block) -> Events: ...

    @abstractmethod
    def ended(self) -> Events: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    def count(self) -> dict[str, Any]:
        """The prompt may exceed the context, as callers ask to find that out."""
        prompt = prepare_chat(self._served, self.body, self._served.client.prompts.for_counting())
        return {"input_tokens": len(prompt.token_ids)}

    def about_prompt(self, output: RequestOutput) -> dict[str, Any]:
        fields = super().about_prompt(output)
        self.media = {"media": fields["media"]} if output.media else {}
        return fields

    def chunks(self, output: RequestOutput) -> Events:
        for chunk in super().chunks(output):
            if not self.end:
                yield from self.started()
            [self.end] = chunk["choices"]
            yield from self._take(self.end["delta"])

    def last_chunks(self) -> Events:
        yield from self._close()
        yield from self.ended()

    def reply(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        [self.end] = super().reply(outputs)["choices"]
        deque(self._take(self.end["message"]), maxlen=0)
        return self.whole()

    def _take(self, delta: dict[str, Any]) -> Events:
        self._logprobs += (self.end["logprobs"] or {}).get("content", ())
        if text := delta.get("reasoning"):
            yield from self._add("reasoning", text)
        if text := delta.get("content"):
            yield from self._add("text", text)
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                yield from self._open("call", call["function"]["name"], call["id"])
            if text := call["function"]["arguments"]:
                yield from self._add("call", text)

    def _add(self, kind: Kind, text: str) -> Events:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        block, logprobs = self.blocks[-1], []
        if kind == "text":
            logprobs, self._logprobs = self._logprobs, []
        block.text += text
        block.logprobs += logprobs
        yield from self.grew(block, text, logprobs)

    def _open(self, kind: Kind, name: str = "", call_id: str = "") -> Events:
        yield from self._close()
        self.blocks.append(Block(len(self.blocks), kind, name, call_id))
        yield from self.opened(self.blocks[-1])

    def _close(self) -> Events:
        if self.blocks:
            if (block := self.blocks[-1]).kind == "text":
                block.logprobs, self._logprobs = block.logprobs + self._logprobs, []
            yield from self.closed(block)
