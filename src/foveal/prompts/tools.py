"""Tools, calls and results as text, for chat templates that have no place for them.

Calls are in Hermes' format, which Qwen's models and many others have learned. The rest is in plain
words, which `benchmarks/tool_use.py` measures: a small model takes tags for something to write.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from foveal.inputs import Message
from foveal.prompts.messages import Part, joined_parts, text_part

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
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


def as_result(*contents: Sequence[Part]) -> list[Part]:
    parts: list[Part] = []
    for content in contents:
        parts = joined_parts(joined_parts(parts, [text_part(RESULT_OPEN)]), content, "\n")
    return joined_parts(parts, [text_part(RESULT_CLOSE)])


def _with_calls_as_text(message: Message) -> Message:
    fields = dict(message)
    for call in fields.pop("tool_calls", ()):
        called = _json({key: call["function"].get(key) for key in ("name", "arguments")})
        text = text_part(f"{CALL_OPEN}\n{called}\n{CALL_CLOSE}")
        fields["content"] = joined_parts(fields["content"], [text], "\n")
    return fields


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)
