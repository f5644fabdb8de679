"""The body of /v1/messages with its tools, and the chat that it stands for."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from foveal.protocols.blocks import as_chat, function_tool, tool_call
from foveal.protocols.bodies import ChatBody, Envelope, Items, Part, Text, Texts
from foveal.protocols.errors import APIError

# Anthropic runs these itself, and a model can answer without them. Versions follow the name.
SEARCH = "tool_search_tool"
HOSTED = ("web_search", "web_fetch", "code_execution", "advisor", SEARCH)
HOSTED_FIELDS = ("mcp_servers", "container")  # These need a service beside the model.
HINTS = ("inference_geo", "speed")
# Claude Code opens its system prompt with this line, whose hash would defeat the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"


class Tool(Part):
    type: Text | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return (self.type or "").startswith(HOSTED)

    def for_chat(self) -> Any:
        if self.type not in (None, "custom"):
            raise APIError(
                f"the tool {self.type!r} is not supported; only custom tools are", "tools"
            )
        return function_tool(self.name, self.description, self.input_schema, self.strict)


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> Any:
        if self.type == "tool":
            return function_tool(self.name, None, None, None)
        return "required" if self.type == "any" else self.type


class ToolReference(Part):
    """What the client's own search for a tool has found."""

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Any]:
        return [f"The tool {self.tool_name} can now be called.\n"]


class ChangedTool(Part):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: Tool | None = None


class ToolChange(Part):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    @property
    def tool_name(self) -> str:
        return (self.tool.definition or self.tool).name

    def parts(self) -> list[Any]:
        when = "now" if self.type == "tool_addition" else "no longer"
        return [f"The tool {self.tool_name} can {when} be called.\n"]


def offered(
    tools: Sequence[Tool], changes: Iterable[ToolChange | ToolReference], choice: ToolChoice | None
) -> list[Any]:
    """The functions that the model may call after these changes. Added ones come last.

    A deferred tool waits for a reference, unless it is chosen, or the search for it is hosted.
    """
    known, chosen = {tool.name: tool for tool in tools}, choice.name if choice else None
    is_search_hosted = any((tool.type or "").startswith(SEARCH) for tool in tools)
    shown = {
        name: tool
        for name, tool in known.items()
        if not tool.defer_loading or is_search_hosted or name == chosen
    }
    for change in changes:
        name = change.tool_name
        if isinstance(change, ToolChange) and change.tool.definition:
            known[name] = change.tool.definition
        if change.type == "tool_removal":
            shown.pop(name, None)
        elif name in known:
            shown[name] = known[name]
    usable = [tool for tool in shown.values() if not tool.is_hosted]
    is_demanded = choice and choice.type == "any" and shown and not usable
    if is_demanded or (chosen in shown and shown[chosen].is_hosted):
        raise APIError("tool_choice asks for a hosted tool, which is not supported", "tool_choice")
    return [tool.for_chat() for tool in usable]


class TextBlock(Part):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Any]:
        return [self.text]


class Base64Source(Part):
    type: Literal["base64"]
    data: str


class UrlSource(Part):
    type: Literal["url"]
    url: str


class TextSource(Part):
    type: Literal["text"]
    data: str


class ImageBlock(Part):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]

    def parts(self) -> list[Any]:
        source = self.source
        url = source.url if isinstance(source, UrlSource) else f"data:;base64,{source.data}"
        return [{"type": "image_url", "image_url": {"url": url}}]


class ContentSource(Part):
    type: Literal["content"]
    content: str | Items[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]]


class DocumentBlock(Part):
    type: Literal["document"]
    source: Annotated[Base64Source | TextSource | ContentSource, Field(discriminator="type")]
    title: str | None = None
    context: str | None = None
    citations: dict[str, Any] | None = None

    def parts(self) -> list[Any]:
        if self.citations and self.citations.get("enabled"):
            raise APIError("a document's citations are not supported", "messages")
        notes, source = [*filter(None, (self.title, self.context))], self.source
        if isinstance(source, Base64Source):
            return [
                *notes,
                {"type": "file", "file": {"file_data": source.data, "filename": self.title}},
            ]
        return notes + _parts(source.data if isinstance(source, TextSource) else source.content)


class SearchResult(Part):
    type: Literal["search_result"]
    source: str
    title: str
    content: Items[TextBlock]
    citations: dict[str, Any] | None = None

    def parts(self) -> list[Any]:
        if self.citations and self.citations.get("enabled"):
            raise APIError("a search result's citations are not supported", "messages")
        return ["\n".join([self.title, f"Source: {self.source}", *_parts(self.content), ""])]


Shown: TypeAlias = TextBlock | ImageBlock | DocumentBlock | SearchResult | ToolReference


class ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[Shown, Field(discriminator="type")]] | None = None
    is_error: bool | None = None

    def message(self) -> dict[str, Any]:
        """No template has a place for `is_error`, so it is said in the text."""
        parts = ["Error:"] * bool(self.is_error) + _parts(self.content or "")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class Message(Part):
    role: Literal["user", "assistant", "system"]
    content: (
        str
        | Items[
            Annotated[
                Shown | ToolUse | ToolResult | ToolChange | ThinkingBlock,
                Field(discriminator="type"),
            ]
        ]
    )
    clear_at: Literal["next_user_message", "never"] | None = None

    @property
    def blocks(self) -> list[Any]:
        content = self.content
        return [TextBlock(type="text", text=content)] if isinstance(content, str) else content


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class OutputFormat(Part):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part):
    effort: str | None = None
    format: OutputFormat | None = None


class Edits(Part):
    edits: Items[dict[str, Any]] = []


class CountBody(Envelope):
    messages: Items[Message]
    system: str | Items[TextBlock] = ""
    tools: Items[Tool] = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig.model_construct()
    output_format: OutputFormat | None = None  # This is the older place of the format.
    context_management: Edits | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Texts | None = None
    stream: bool = False

    @classmethod
    def in_our_terms(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in HOSTED_FIELDS:
            if fields.pop(name, None):
                raise APIError(f"{name} is not supported", name)
        return {name: value for name, value in fields.items() if name not in HINTS}

    def for_chat(self, thinks: bool) -> ChatBody:
        """A budget means nothing unless the model `thinks`."""
        if self.context_management and any(
            e.get("keep") != "all" for e in self.context_management.edits
        ):
            raise APIError("context_management can only keep all", "context_management")
        system = [
            text for text in _parts(self.system) if text and not text.startswith(BILLING_HEADER)
        ]
        messages = [{"role": "system", "content": system}] if system else []
        for role, run in groupby(self._uncleared(), lambda message: message.role):
            messages += _turns(role, [block for message in run for block in message.blocks])
        goes_on = bool(messages) and messages[-1]["role"] == "assistant"
        choice, thinking = self.tool_choice, self.thinking
        format_ = self.output_config.format or self.output_format
        fields = {
            "messages": messages,
            "continue_final_message": goes_on or None,
            "add_generation_prompt": False if goes_on else None,
            "stream": self.stream,
            "max_completion_tokens": 1 if self.max_tokens == 0 else self.max_tokens,
            "stop": self.stop_sequences,
            "tools": offered(self.tools, self._tool_changes(), choice) or None,
            "tool_choice": choice and choice.for_chat(),
            "parallel_tool_calls": choice and not choice.disable_parallel_tool_use,
            "response_format": format_ and {"type": "json_schema", "schema": format_.schema_},
            "reasoning_effort": self._effort(),
            "thinking_token_budget": thinking.budget_tokens if thinking and thinks else None,
            "include_reasoning": thinking and thinking.display != "omitted",
        }
        return as_chat(self, fields)

    def _uncleared(self) -> Iterator[Message]:
        users = [at for at, message in enumerate(self.messages) if message.role == "user"]
        for at, message in enumerate(self.messages):
            if not (message.clear_at == "next_user_message" and users and at < users[-1]):
                yield message

    def _tool_changes(self) -> Iterator[ToolChange | ToolReference]:
        for block in (block for message in self.messages for block in message.blocks):
            inside = block.content if isinstance(block, ToolResult) else None
            for each in inside if isinstance(inside, list) else [block]:
                if isinstance(each, ToolChange | ToolReference):
                    yield each

    def _effort(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        effort = self.output_config.effort or ("medium" if self.thinking else None)
        return "high" if effort in ("max", "xhigh") else effort


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=0)]


def _parts(content: str | Iterable[Shown | ToolChange]) -> list[Any]:
    return (
        [content] if isinstance(content, str) else [p for block in content for p in block.parts()]
    )


def _turns(role: str, blocks: list[Any]) -> Iterator[dict[str, Any]]:
    """The results of tools are turns of their own, which come before the rest of the user's."""
    own = {"assistant": (ToolUse, ThinkingBlock), "user": (ToolResult,), "system": (ToolChange,)}
    for block in blocks:
        if not isinstance(block, (Shown, *own[role])):
            raise APIError(
                f"a message of the {role}'s cannot have a {block.type} block", "messages"
            )
    results = [block.message() for block in blocks if isinstance(block, ToolResult)]
    parts = _parts(block for block in blocks if isinstance(block, Shown | ToolChange))
    thought = "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    calls = [tool_call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUse)]
    yield from results
    if parts or not results:
        yield {
            "role": role,
            "content": parts,
            "reasoning": thought or None,
            "tool_calls": calls or None,
        }
