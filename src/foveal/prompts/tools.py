"""Tools and calls, for chat templates that cannot take them as they come.

Where a template has no place for them, they are written into the turns in Hermes' format, which
Qwen's models and many others have learned.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from foveal.inputs import Message

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
INSTRUCTIONS = (
    "These functions are available to you:\n<tools>\n{}\n</tools>\n"
    f"To use one, write {CALL_OPEN}, a JSON object with its name and its arguments, "
    f"and {CALL_CLOSE}.\n\n"
)


def with_tools_as_text(
    conversation: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None
) -> list[Message]:
    """Writes tools, calls and results into the turns as text. Contents are lists of parts."""
    turns: list[Message] = []
    after_result = False
    for message in conversation:
        role, parts = message["role"], list(message["content"])
        for call in message.get("tool_calls") or ():
            called = {key: call["function"].get(key) for key in ("name", "arguments")}
            parts.append(_text(f"{CALL_OPEN}\n{_json(called)}\n{CALL_CLOSE}"))
        if role == "tool":
            parts = [_text("<tool_response>"), *parts, _text("</tool_response>")]
            # Some templates insist that the roles alternate.
            results = turns.pop()["content"] if after_result else []
            results += parts
            role, parts = "user", results
        after_result = message["role"] == "tool"
        turns.append({"role": role, "content": parts})
    if tools:
        listed, parts = INSTRUCTIONS.format("\n".join(map(_json, tools))), turns[0]["content"]
        # The list joins the first text part, as some templates show only one of a system message.
        first = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
        parts.insert(0, _text(listed + first))
    return turns


def one_call_a_turn(conversation: Sequence[Message]) -> list[Message]:
    """Harmony's template shows only a turn's first call, and refuses both text and a thought.

    So each call gets a turn of its own, before its result, and the text joins the thought.
    """
    turns, rest = [], list(conversation)
    while rest:
        message = rest.pop(0)
        if not (calls := message.get("tool_calls")):
            turns.append(message)
            continue
        texts = [message.get("thinking"), *(part.get("text") for part in message["content"])]
        results = [*takewhile(lambda later: later["role"] == "tool", rest)]
        thought, rest = "\n".join(filter(None, texts)), rest[len(results) :]
        for call in calls:
            turns.append(
                {"role": message["role"], "content": [], "thinking": thought, "tool_calls": [call]}
            )
            own = [r for r in results if r.get("tool_call_id") == call.get("id")] or results
            turns += own[:1]
            thought, results = "", [r for r in results if r is not own[0]]
        turns += results
    return turns


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)
