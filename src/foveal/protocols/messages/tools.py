"""The tools of /v1/messages, which a conversation can add to and take from."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from foveal.protocols.blocks import function_tool
from foveal.protocols.bodies import Part, Text
from foveal.protocols.errors import APIError

# Anthropic runs these itself, and a model can answer without them. Versions follow the name.
SEARCH = "tool_search_tool"
HOSTED = ("web_search", "web_fetch", "code_execution", "advisor", SEARCH)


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
