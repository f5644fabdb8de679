"""The tools of /v1/responses, as the plain functions that a chat has."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from foveal.protocols.blocks import function_tool
from foveal.protocols.bodies import Items, Part, Text
from foveal.protocols.errors import APIError

# OpenAI runs these itself, and a model can answer without them. Versions follow the name.
HOSTED = (
    *("web_search", "file_search", "tool_search", "code_interpreter", "image_generation"),
    *("mcp", "clock", "programmatic_tool_calling"),
)
USUAL_NAMESPACE = "functions"
INPUT = "input"  # A custom tool is a function with this one argument.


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
