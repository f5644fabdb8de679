"""Tools, calls and results as text, for chat templates that have no place for them.

Unless a template names another format, calls are in Hermes', which Qwen's models and many others
have learned. The rest is in plain words, which `benchmarks/tool_use.py` measures: a small model
takes tags for something to write.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from foveal.inputs import Message
from foveal.prompts.messages import Part, joined_parts, text_part

Calls = Sequence[Mapping[str, Any]]  # Each has a name and arguments.

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
LIST_OPEN, LIST_CLOSE = "<|tool_call|>", "<|/tool_call|>"  # Around a JSON list of calls.
PYTHON_OPEN, PYTHON_CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"  # Around a Python list.
LFM_SIGN = "List of tools: "
PHI_SIGN = "<|/tool|>"  # Phi-4-mini's template takes the tools only from the system message.
PHI_SYSTEM = "You are a helpful assistant with some tools."
INSTRUCTIONS = (
    "These functions are available to you:\n<tools>\n{}\n</tools>\n"
    f"To use one, write {CALL_OPEN}, a JSON object with its name and its arguments, "
    f"and {CALL_CLOSE}."
)
RESULT_OPEN = "The function returned:"
RESULT_CLOSE = "Answer in plain words, or call another function if you need more."


def with_tools_as_text(
    conversation: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None
) -> list[Message]:
    """Contents are lists of parts. Results that follow each other are one turn of the user's."""
    turns: list[Message] = []
    for is_result, run in groupby(conversation, lambda message: message["role"] == "tool"):
        if is_result:
            turns.append({"role": "user", "content": as_result(*(m["content"] for m in run))})
        else:
            turns += map(_with_calls_as_text, run)
    if tools:
        listed = text_part(INSTRUCTIONS.format("\n".join(map(_json, tools))))
        turns[0] = {**turns[0], "content": joined_parts([listed], turns[0]["content"])}
    return turns


def with_learned_markup(
    conversation: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None, template: str
) -> Sequence[Message]:
    """Some templates offer tools, but leave it to their caller to write the earlier calls."""
    if "tool_calls" in template:
        return conversation
    if PHI_SIGN in template:
        turns = [_with_calls_as_text(m, lambda c: _as_list(c) + LIST_CLOSE) for m in conversation]
        return _with_system_tools(turns, tools) if tools else turns
    if LIST_OPEN in template:
        return [_with_calls_as_text(message, _as_list) for message in conversation]
    if LFM_SIGN in template:
        return [_with_calls_as_text(message, _as_python) for message in conversation]
    return [*map(_with_calls_as_text, conversation)] if CALL_OPEN in template else conversation


def as_result(*contents: Sequence[Part]) -> list[Part]:
    parts: list[Part] = []
    for content in contents:
        parts = joined_parts(joined_parts(parts, [text_part(RESULT_OPEN)]), content, "\n")
    return joined_parts(parts, [text_part(RESULT_CLOSE)])


def _with_system_tools(turns: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    if turns[0]["role"] != "system":
        turns = [{"role": "system", "content": [text_part(PHI_SYSTEM)]}, *turns]
    functions = [
        tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in tools
    ]
    return [{**turns[0], "tools": _json(functions)}, *turns[1:]]


def _as_hermes(calls: Calls) -> str:
    return "\n".join(f"{CALL_OPEN}\n{_json(call)}\n{CALL_CLOSE}" for call in calls)


def _as_list(calls: Calls) -> str:
    return LIST_OPEN + _json(calls)


def _as_python(calls: Calls) -> str:
    def keywords(arguments: Mapping[str, Any] | str) -> str:
        if isinstance(arguments, str):
            return arguments
        return ", ".join(f"{key}={_literal(value)}" for key, value in arguments.items())

    listed = ", ".join(f"{call['name']}({keywords(call['arguments'] or {})})" for call in calls)
    return f"{PYTHON_OPEN}[{listed}]{PYTHON_CLOSE}"


def _with_calls_as_text(message: Message, write: Callable[[Calls], str] = _as_hermes) -> Message:
    fields = dict(message)
    calls = [
        {key: call["function"].get(key) for key in ("name", "arguments")}
        for call in fields.pop("tool_calls", ())
    ]
    if not calls:
        return fields
    return fields | {"content": joined_parts(fields["content"], [text_part(write(calls))], "\n")}


def _literal(value: object) -> str:
    """Python's, but with JSON's strings, whose escapes leave the guard's marks alone."""
    return repr(value) if value is None or isinstance(value, bool) else _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)
