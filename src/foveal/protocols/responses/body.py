"""The body of /v1/responses with its tools, and the chat that it stands for."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag
from pydantic_core import from_json

from foveal.media.urls import read_data_url
from foveal.protocols.blocks import as_chat, function_tool, tool_call
from foveal.protocols.bodies import ChatBody, Envelope, Items, Part, Text
from foveal.protocols.errors import APIError

# OpenAI runs these itself, and a model can answer without them. Versions follow the name.
HOSTED = (
    *("web_search", "file_search", "tool_search", "code_interpreter", "image_generation"),
    *("mcp", "clock", "programmatic_tool_calling"),
)
USUAL_NAMESPACE = "functions"
INPUT = "input"  # A custom tool is a function with this one argument.
# These need a service beside the model.
HOSTED_FIELDS = ("background", "conversation", "prompt", "context_management")
LOGPROBS = "message.output_text.logprobs"


class InputFormat(Part):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Tool(Part):
    type: Text
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # A custom tool may have this.
    tools: Items["Tool"] = []  # A namespace has these.

    @property
    def is_hosted(self) -> bool:
        return self.type.startswith(HOSTED)

    def echoed(self) -> dict[str, Any]:
        fields = {"description", "parameters", "strict"} if self.type == "function" else ()
        return dict.fromkeys(fields) | self.model_dump(exclude_unset=True)


class ToolChoice(Tool):
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Items["ToolChoice"] = []  # type: ignore[assignment]


class Offered(NamedTuple):
    tool: Tool
    namespace: Tool | None

    @property
    def name(self) -> str:
        return flat_name(self.namespace.name if self.namespace else None, self.tool.name)


class Toolbox:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self.offered: dict[str, Offered] = {}  # By the names that the model sees.
        for own in _flattened(tools, None):
            if self.offered.get(own.name, own).tool.name != own.tool.name:
                raise APIError(f"two tools would have the name {own.name[:200]!r}", "tools")
            self.offered[own.name] = own

    def functions(self) -> Iterator[Any]:
        """A namespace's description stands once, before that of its first tool."""
        last = None
        for name, (tool, namespace) in self.offered.items():
            description = tool.description
            if namespace is not last and namespace and namespace.description:
                about = f"About the {namespace.name} tools: {namespace.description}"
                description = f"{about}\n\n{description or ''}"
            last = namespace
            if tool.type == "custom":
                yield function_tool(name, description, *_custom_parameters(tool.format))
            else:
                yield function_tool(name, description, tool.parameters, tool.strict)

    def choice(self, choice: str | ToolChoice) -> Any:
        if isinstance(choice, str):
            return choice
        if choice.type != "allowed_tools":
            return self._named(choice)
        tools = [self._named(tool) for tool in choice.tools if not tool.is_hosted]
        if not tools and choice.mode == "auto":
            return "none"
        return {"type": choice.type, choice.type: {"mode": choice.mode, "tools": tools}}

    def _named(self, choice: ToolChoice) -> Any:
        if choice.type not in ("function", "custom"):
            problem = f"tool_choice asks for {choice.type!r}, which is no function or custom tool"
            raise APIError(problem, "tool_choice")
        name = flat_name(choice.namespace, choice.name)
        alike = [flat for flat, (tool, _) in self.offered.items() if tool.name == name]
        return function_tool(alike[0] if len(alike) == 1 else name, None, None, None)


def flat_name(namespace: str | None, name: str) -> str:
    """Some templates allow only letters, digits, dashes and underscores in a name."""
    return name if namespace in (None, "", USUAL_NAMESPACE) else f"{namespace}__{name}"


def custom_input(arguments: str) -> str:
    """A model may give the one argument another name, and max_tokens may cut it."""
    with suppress(ValueError):
        values = from_json(arguments, allow_partial="trailing-strings")
        if isinstance(values, dict) and len(values) == 1:
            [value] = values.values()
            return value if isinstance(value, str) else arguments
    return arguments


def _flattened(tools: Iterable[Tool], namespace: Tool | None) -> Iterator[Offered]:
    for tool in tools:
        if tool.type in ("function", "custom"):
            yield Offered(tool, namespace)
        elif tool.type == "namespace" and not namespace:
            yield from _flattened(tool.tools, tool)
        elif not tool.is_hosted:
            kinds = "functions, custom tools and namespaces of those"
            raise APIError(f"the tool {tool.type!r} is not supported; {kinds} are", "tools")


def _custom_parameters(format_: InputFormat | None) -> tuple[dict[str, Any], bool]:
    """Returns the schema, and whether it is enforced. A Lark grammar is only shown to the model."""
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if format_ and format_.type == "grammar" and format_.syntax == "regex":
        text["pattern"] = f"^(?:{format_.definition})$"
    elif format_ and format_.type == "grammar":
        text["description"] += f" It must match this Lark grammar:\n{format_.definition}"
    schema = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
    return schema | {"additionalProperties": False}, "pattern" in text


class Message(Part):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Items[dict[str, Any]]


class FunctionCall(Part):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCall(Part):
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class FunctionOutput(Part):
    call_id: str
    output: str | Items[dict[str, Any]]


class Words(Part):
    text: str


class Thought(Part):
    summary: Items[Words] | None = None
    content: Items[Words] | None = None


class Reference(Part):
    id: Text


class MoreTools(Part):
    tools: Items[Tool]


def _type_of(item: Any) -> object:
    if not isinstance(item, dict):
        return "message"
    return item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[FunctionOutput, Tag("function_call_output")]
    | Annotated[CustomCall, Tag("custom_tool_call")]
    | Annotated[FunctionOutput, Tag("custom_tool_call_output")]
    | Annotated[MoreTools, Tag("additional_tools")]
    | Annotated[Thought, Tag("reasoning")]
    | Annotated[Reference, Tag("item_reference")],
    Discriminator(_type_of),
]


class TextOptions(Part):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ReasoningOptions(Part):
    effort: str | None = None
    summary: str | None = None


class ResponsesBody(Envelope):
    input: str | Items[Item] = []
    instructions: str | None = None
    previous_response_id: Text | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions.model_construct()
    reasoning: ReasoningOptions = ReasoningOptions.model_construct()
    include: Items[str] = []
    top_logprobs: int | None = None
    metadata: dict[str, Any] = {}
    # A prompt that is too long is an error with either value. No hosted tool is ever called.
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: int | None = None
    stream_options: dict[str, Any] | None = None

    @classmethod
    def in_our_terms(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in HOSTED_FIELDS:
            if fields.pop(name, None):
                raise APIError(f"{name} is not supported; use input or previous_response_id", name)
        if isinstance(text := fields.get("input"), str):
            fields["input"] = [{"role": "user", "content": text}]
        return fields

    def toolbox(self, items: Iterable[object]) -> Toolbox:
        added = (tool for item in items if isinstance(item, MoreTools) for tool in item.tools)
        return Toolbox([*self.tools, *added])

    def for_chat(self, items: Iterable[object], toolbox: Toolbox) -> ChatBody:
        """`items` are the whole conversation, with no references."""
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        format_ = self.text.format
        if self.tool_choice == "required" and self.tools and not toolbox.offered:
            raise APIError("tool_choice needs a tool that is not hosted", "tool_choice")
        if format_ and format_.get("type") == "json_schema":
            format_ = {"type": "json_schema", "json_schema": format_}
        fields = {
            "messages": opening + _messages(items),
            "stream": self.stream,
            "max_completion_tokens": self.max_output_tokens,
            "tools": [*toolbox.functions()] or None,
            "tool_choice": toolbox.choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": format_,
            "verbosity": self.text.verbosity,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": LOGPROBS in self.include or bool(self.top_logprobs) or None,
            "top_logprobs": self.top_logprobs,
        }
        return as_chat(self, fields)


def _messages(items: Iterable[object]) -> list[dict[str, Any]]:
    """A thought, a text and calls that follow each other are one turn of the assistant's."""
    messages: list[dict[str, Any]] = []

    def turn(is_new: bool = False) -> dict[str, Any]:
        if is_new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": None})
        return messages[-1]

    for item in items:
        match item:
            case Thought() if words := item.content or item.summary:
                turn(is_new=True)["reasoning"] = "\n\n".join(each.text for each in words)
            case FunctionCall() | CustomCall():
                given = item.arguments if isinstance(item, FunctionCall) else {INPUT: item.input}
                call = tool_call(item.call_id, flat_name(item.namespace, item.name), given)
                turn().setdefault("tool_calls", []).append(call)
            case FunctionOutput():
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)}
                )
            case Message(role="assistant"):
                turn()["content"] = (turn()["content"] or []) + _parts(item.content)
            case Message():
                messages.append({"role": item.role, "content": _parts(item.content)})
    return messages


def _parts(content: str | list[dict[str, Any]]) -> list[Any]:
    """A chat takes these parts as they are, but for a file of text, and a text's logprobs."""

    def converted(part: dict[str, Any]) -> object:
        if part.get("file_id"):
            raise APIError("file_id is not supported; send the content as a data URL", "input")
        if isinstance(url := part.get("file_data"), str) and url.startswith("data:text/"):
            try:
                return read_data_url(url).decode("utf-8-sig")
            except UnicodeDecodeError:
                raise APIError("a file of text must be in UTF-8", "input") from None
        return {key: value for key, value in part.items() if key != "logprobs"}

    return [content] if isinstance(content, str) else [*map(converted, content)]
