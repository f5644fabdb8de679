"""What a request's tools and tool_choice mean for its answer."""

from dataclasses import asdict

from pydantic_core import to_json

from foveal.constraints.reasoning import ANY_TEXT
from foveal.constraints.translation import lark_schema
from foveal.parsers.calls import CallFormat, HermesFormat
from foveal.protocols.bodies import ChatBody, Function, Tool, Tools, ToolSubset
from foveal.protocols.chat_completions.sampling import Constraint
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.structured_outputs import StructuredOutputsParams


def plan_tools(
    served: ServedModel, body: ChatBody, content: Constraint | None
) -> tuple[CallFormat | None, Constraint | None]:
    """Returns the format of the answer's calls, if it may have any, and its constraint."""
    choice = body.tool_choice or "auto"
    if not body.tools and choice not in ("none", "auto"):
        raise APIError("tool_choice needs tools", "tool_choice")
    functions = [tool.function for tool in Tools.parse(to_json({"tools": body.tools or []})).tools]
    if choice == "none" or not functions:
        return None, content

    builder = served.client.builder
    options = dict(builder.rules.grammars.defaults)
    calls, otherwise = (served.calls or HermesFormat)(builder.prompts.tokenizer, functions), None
    is_subset = isinstance(choice, ToolSubset)
    if isinstance(choice, ToolSubset):
        functions, choice = _named(functions, choice.allowed_tools.tools), choice.allowed_tools.mode
    if isinstance(choice, Tool):
        functions = _named(functions, [choice])
    elif choice == "auto":
        _require_auto(served)
        if not (content or is_subset or any(function.strict for function in functions)):
            return calls, None
        otherwise = _as_term(content, options) if content else ANY_TEXT
    if content and not otherwise:
        raise APIError(f"{content[0]} has no use, since tool_choice forces a call", content[0])
    is_parallel = body.parallel_tool_calls and not isinstance(choice, Tool)
    try:
        grammar = calls.grammar(functions, is_parallel, otherwise, **options)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise APIError(f"a tool's parameters cannot be compiled: {error}", "tools") from None
    return calls, ("tools", StructuredOutputsParams(grammar=grammar))


def _named(functions: list[Function], chosen: list[Tool]) -> list[Function]:
    if not (names := {tool.function.name for tool in chosen}):
        raise APIError('tool_choice allows no tool; "none" asks for that', "tool_choice")
    if unknown := names - {function.name for function in functions}:
        raise APIError(f"tool_choice names {min(unknown)!r}, not a tool", "tool_choice")
    return [function for function in functions if function.name in names]


def _require_auto(served: ServedModel) -> None:
    if not served.options.enable_auto_tool_choice:
        raise APIError("tool_choice auto is off on this server", "tool_choice")
    if served.calls is None:
        raise APIError(
            "this model writes its calls in a format that Foveal does not know, so tool_choice "
            "can be required or a name, but not auto",
            "tool_choice",
        )


def _as_term(content: Constraint, options: dict[str, bool]) -> str:
    field, asked = content
    if asked.json is None and not asked.json_object:
        raise APIError(f"beside tools, {field} can ask only for JSON", field)
    given = {name: value for name, value in asdict(asked).items() if value}
    try:
        return lark_schema(
            {"type": "object"} if asked.json is None else asked.json, **options | given
        )
    except (ValueError, RecursionError) as error:
        raise APIError(f"{field}: {error}", field) from None
