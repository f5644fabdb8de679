"""The bodies of Ollama's routes, and the bodies of ours that they stand for."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from foveal.hub import ollama
from foveal.protocols.blocks import tool_call
from foveal.protocols.bodies import Envelope, Items, Part
from foveal.protocols.dialects import set_once
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel

# Ollama's own defaults, which the model's and then the request's replace.
USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
EFFORTS = {False: "none", True: "medium", "max": "high"}
REFUSED = ("suffix", "template", "_debug_render_only", "width", "height", "steps")
# These let Ollama cut a chat that is too long, which Foveal refuses instead.
PERMISSIONS = ("truncate", "shift")


class ShowBody(Envelope):
    name: str | None = None  # Ollama's command line sends this, beside an empty `model`.


class Loading(Envelope):
    """A request that asks for nothing loads its model, or with a keep_alive of 0 unloads it."""

    keep_alive: Any = None
    options: dict[str, Any] = {}

    @property
    def only_loads(self) -> bool:
        raise NotImplementedError

    def idle_reply(self) -> dict[str, Any]:
        """The fields that stand in the answer's place."""
        raise NotImplementedError


class EmbedBody(Loading):
    input: str | Items[str] = ""
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0)] = 0

    @property
    def only_loads(self) -> bool:
        return not self.input

    def idle_reply(self) -> dict[str, Any]:
        return {"embeddings": []}

    def for_embeddings(self) -> dict[str, Any]:
        """Ollama normalizes every embedding on this route. No option bears on one."""
        own = {"input": self.input, "truncate": self.truncate, "use_activation": True}
        return own | {"dimensions": self.dimensions or None}


class OlderEmbedBody(Loading):
    prompt: str = ""

    @property
    def only_loads(self) -> bool:
        return not self.prompt

    def idle_reply(self) -> dict[str, Any]:
        return {"embedding": []}

    def for_embeddings(self) -> dict[str, Any]:
        return {"input": self.prompt, "use_activation": False}


class Generating(Loading):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0

    @classmethod
    def in_our_terms(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in REFUSED:
            if fields.pop(name, None):
                raise APIError(f"{name} is not supported", name)
        return {name: value for name, value in fields.items() if name not in PERMISSIONS}

    def sampling(self, served: ServedModel) -> dict[str, Any]:
        """The fields of a chat or a completion. Foveal's own may stand in either place."""
        builder, tokenizer = served.client.builder, served.client.prompts.tokenizer
        fields = ollama.with_stop_tokens(ollama.sampling(self.options), tokenizer.added_token_id)
        own = {"model": self.model, "stream": self.stream, "json_schema": self._schema()}
        for name, value in (*own.items(), *(self.model_extra or {}).items()):
            set_once(fields, name, value, name)
        if fields.get("n", 1) != 1:
            raise APIError("n must be 1 on this route", "n")
        usual = {k: v for k, v in USUAL_SAMPLING.items() if k not in builder.sampling_defaults}
        return usual | fields

    def for_chat(self, served: ServedModel, messages: list[Any]) -> dict[str, Any]:
        thinks = served.client.builder.rules.grammars.thinking is not None
        if self.think and not thinks:
            raise APIError(f"{self.model or 'this model'!r} does not support thinking", "think")
        own = {"messages": messages, "logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        if self.think is not None:
            own["reasoning_effort"] = EFFORTS.get(self.think, self.think)
        if thinks and self.think is False:  # Not every template has a switch.
            own["thinking_token_budget"] = 0
        return self.sampling(served) | own

    def _schema(self) -> object:
        return {"type": "object"} if self.format == "json" else self.format or None


class GenerateBody(Generating):
    prompt: str = ""
    system: str = ""
    images: Items[str] = []
    context: Items[int] = []
    raw: bool = False

    @property
    def only_loads(self) -> bool:
        return not (self.prompt or self.images)

    def idle_reply(self) -> dict[str, Any]:
        return {"response": ""}

    def as_messages(self) -> list[Any]:
        if self.context and self.images:
            raise APIError("context cannot go with images; use /api/chat", "context")
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.prompt, "images": self.images}]

    def for_completion(self, served: ServedModel) -> dict[str, Any]:
        for name in ("system", "context", "images", "think"):
            if getattr(self, name):
                raise APIError(f"a raw prompt, which has no template, cannot have {name}", name)
        logprobs = self.top_logprobs if self.logprobs else None
        return self.sampling(served) | {"prompt": self.prompt, "logprobs": logprobs}


class CalledFunction(Part):
    name: str
    arguments: dict[str, Any] | None = None


class Call(Part):
    id: str | None = None
    function: CalledFunction


class Message(Part):
    role: str
    content: str | None = None
    tool_calls: Items[Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    @field_validator("role")
    @classmethod
    def _lowered(cls, role: str) -> str:
        return role.lower()


class OllamaChatBody(Generating):
    messages: Items[Message] = []
    tools: Items[dict[str, Any]] = []

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def idle_reply(self) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": ""}}

    def conversation(self, served: ServedModel) -> dict[str, Any]:
        """A last message of the assistant's is the start of the answer."""
        fields = self.for_chat(served, [*_turns(self.messages)]) | {"tools": self.tools or None}
        if (last := self.messages[-1]).role == "assistant" and not last.tool_calls:
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        return fields


def _turns(messages: Iterable[Message]) -> Iterator[dict[str, Any]]:
    """Templates pair calls and results by id, which most of Ollama's clients leave out.

    A result belongs to the first open call that has its id, or else its name, or else to the first.
    """
    ids, pending = map("call{:05}".format, itertools.count()), dict[str, Call]()
    for message in messages:
        turn = {
            **(message.model_extra or {}),
            "role": message.role,
            "content": message.content or "",
        }
        if message.tool_calls:
            pending = {next(ids): call for call in message.tool_calls}
            turn["tool_calls"] = [
                tool_call(id_, call.function.name, call.function.arguments or {})
                for id_, call in pending.items()
            ]
        elif message.role == "tool":
            name = message.tool_name or turn.get("name")
            by_id = (
                k for k, call in pending.items() if call.id and call.id == message.tool_call_id
            )
            by_name = (k for k, call in pending.items() if call.function.name == name)
            turn["tool_call_id"] = id_ = next(itertools.chain(by_id, by_name, pending, ids))
            turn["name"] = pending.pop(id_).function.name if id_ in pending else name
        yield turn
