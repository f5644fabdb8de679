"""Fits a chat to its template, so that every text in it reaches the prompt.

Templates drop or refuse what their authors did not expect, such as a second system message. Short
probe chats show what a template carries, and what it does not carry moves to a place that it does.
A message moves only into its neighbour, so the tokens of earlier turns stay as they were.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from foveal.errors import InputError
from foveal.inputs import Message
from foveal.prompts.messages import REASONING_KEYS, joined_parts, text_part
from foveal.prompts.tools import as_result

INSTRUCTIONS = ("system", "developer")
# How a probe goes on from a turn of the assistant's, with or without calls.
FROM_ASSISTANT = {"assistant": "assistant user", "call": "call tool assistant user"}
# No Jinja filter, such as `upper` or `tojson`, changes digits.
MARKER, MARKERS = "5830{:07}1726", re.compile(r"5830\d{7}1726")

TOOL_MARKER = MARKER.format(9_999_999)
NO_PARAMETERS = {"type": "object", "properties": {}}
BARE_TOOL = {"type": "function", "function": {"name": f"f{TOOL_MARKER}"}}

Tools = Sequence[Mapping[str, Any]] | None
Render = Callable[[Sequence[Message], Tools], str]


class Fitter:
    """Messages have lists of parts as their content. Their media keep their order."""

    def __init__(self, render: Render, has_tools: bool) -> None:
        self._render, self._tools = render, [_completed(BARE_TOOL)] if has_tools else None
        self._carries = cache(self._probe)
        self._completes_tools = (
            has_tools and self._carries("user") and not self._probe("user", [BARE_TOOL])
        )

    def fit_tools(self, tools: Tools) -> Tools:
        """A function's description and parameters are optional, but some templates need both."""
        return [*map(_completed, tools)] if tools and self._completes_tools else tools

    def fit(self, conversation: Sequence[Message]) -> list[Message]:
        if not self._carries("user"):  # It needs more than a text, so probes show nothing.
            return [*conversation]
        opening = [*takewhile(lambda message: message["role"] in INSTRUCTIONS, conversation)]
        rest = conversation[len(opening) :]
        turns: list[Message] = []
        for message in opening:
            self._add_opening(turns, message, is_alone=not rest)
        for message in self._with_calls_apart(self._with_answers_joined(rest)):
            self._add(turns, message)
        return turns

    def _add_opening(self, turns: list[Message], message: Message, is_alone: bool) -> None:
        role, user = message["role"], "" if is_alone else "user"
        if not turns:
            turns.append(message if self._carries(f"{role} {user}") else _from_user(message))
        elif (first := turns[0]["role"]) != "user" and self._carries(f"{first} {role} {user}"):
            turns.append(message)
        else:
            turns[-1] = _joined(turns[-1], message)

    def _add(self, turns: list[Message], message: Message) -> None:
        kind, last = _kind(message), _kind(turns[-1]) if turns else "system"
        before = {"tool": "user call tool", "assistant": "user assistant"}.get(last, "user")
        joins = False
        if kind in INSTRUCTIONS:
            shapes = f"{before} {kind}", f"user {kind} assistant {kind} user"
            if not all(map(self._carries, shapes)):
                # A new turn of the user's would make some templates drop the thoughts before it.
                message, joins = _from_user(_labelled(message)), last in ("user", "tool")
        elif kind == "tool" and last not in ("call", "tool"):
            if not self._carries(f"{before} tool"):
                result = _from_user({**message, "content": as_result(message["content"])})
                message, joins = result, last == "user"
        elif kind == "user" and last in ("user", "tool"):
            joins = not self._carries(f"{before} user")
            message = _labelled(message) if joins and last == "tool" else message
        elif kind in FROM_ASSISTANT:
            is_first = last in INSTRUCTIONS and all(t["role"] in INSTRUCTIONS for t in turns)
            if is_first and not self._carries(FROM_ASSISTANT[kind]):
                turns.append({"role": "user", "content": [text_part("")]})
        turns.append(_joined(turns.pop(), message) if joins else message)

    def _with_answers_joined(self, conversation: Sequence[Message]) -> list[Message]:
        turns: list[Message] = []
        for message in conversation:
            follows = turns and _kind(turns[-1]) == "assistant" == message["role"]
            if follows and not self._carries(f"user assistant {FROM_ASSISTANT[_kind(message)]}"):
                message = _joined(turns.pop(), message)
            turns.append(message)
        return turns

    def _with_calls_apart(self, conversation: Sequence[Message]) -> Iterator[Message]:
        """Some templates show only a turn's first call, and no text beside it."""
        answers = [at for at, message in enumerate(conversation) if _kind(message) == "assistant"]
        end = 0
        for at, message in enumerate(conversation):
            if at < end:
                continue
            if _kind(message) != "call":
                yield message
                continue
            end = at + 1
            while end < len(conversation) and conversation[end]["role"] == "tool":
                end += 1
            results = [*conversation[at + 1 : end]]
            if _has_content(message) and not self._carries("user text+call tool assistant user"):
                text: Message = {"role": "assistant", "content": message["content"]}
                message = {**message, "content": []}
                is_answered = bool(answers) and answers[-1] > at
                # gpt-oss shows a thought only up to the next answer, and takes any text for one.
                if not is_answered and _is_text(text) and self._carries("user thought+call tool"):
                    message = _with_thought(message, *(part["text"] for part in text["content"]))
                elif not results or self._carries("user assistant call tool assistant user"):
                    yield text
                else:
                    parts = joined_parts(_labelled(text)["content"], results[0]["content"])
                    results[0] = {**results[0], "content": parts}
            if len(message["tool_calls"]) == 1 or self._carries("user calls tool tool"):
                yield from (message, *results)
            else:
                yield from _one_call_a_turn(message, results)

    def _probe(self, shape: str, tools: Tools = None) -> bool:
        """Whether a chat of these kinds of message keeps its texts, and its turns in order."""
        kinds, markers = shape.split(), map(MARKER.format, range(100))
        turns, ids, ordered, tools = [], [], [], tools or self._tools
        for kind in kinds:
            turn: dict[str, Any] = {"role": "assistant" if "call" in kind else kind, "content": []}
            if "call" not in kind or "text" in kind:
                turn["content"] = [text_part(next(markers))]
            if "thought" in kind:
                turn |= dict.fromkeys(REASONING_KEYS, next(markers))
            if "call" in kind:
                ids = ["probe1234", "probe5678"][: 1 + (kind == "calls")]
                turn["tool_calls"] = [_marked_call({"id": id_}, next(markers)) for id_ in ids]
            else:
                ordered.append(turn["content"][0]["text"])
            if kind == "tool":
                turn["tool_call_id"] = ids.pop(0) if ids else "probe1234"
            turns.append(turn)
        try:
            shown = [*dict.fromkeys(MARKERS.findall(self._render(turns, tools)))]
        except InputError:
            return False
        is_whole = set(shown) == set(MARKERS.findall(repr([turns, tools])))
        return is_whole and [marker for marker in shown if marker in ordered] == ordered


def require_carried(
    conversation: Sequence[Message], tools: Tools, render: Render, marks_calls: bool = True
) -> None:
    """Renders the chat with a marker for each thing in it, and refuses it if one is missing."""
    marks_tools = bool(tools) and marks_calls
    things = {TOOL_MARKER: "the tools"} if marks_tools else {}

    def marker(thing: str) -> str:
        things[own := MARKER.format(len(things))] = thing
        return own

    def marked(message: Message) -> Message:
        role = message["role"]
        parts = [
            part | {"text": marker(f"the {role} message that begins {part['text'][:40]!r}")}
            if part.get("text", "").strip()
            else part
            for part in message["content"]
        ]
        calls = [
            _marked_call(call, marker(f"the call of {call['function']['name'][:80]!r}"))
            for call in message.get("tool_calls", ())
            if marks_calls
        ]
        return {**message, "content": parts} | ({"tool_calls": calls} if calls else {})

    turns = [*map(marked, conversation)]
    try:
        shown = set(
            MARKERS.findall(render(turns, [_completed(BARE_TOOL)] if marks_tools else tools))
        )
    except InputError:  # The template took the real chat, so it looks into the calls or the texts.
        if marks_calls:
            require_carried(conversation, tools, render, marks_calls=False)
        return
    for own, thing in things.items():
        if own not in shown:
            raise InputError(f"the chat template has no place for {thing}")


def _completed(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping):
        return tool
    defaults = {"description": "", "parameters": NO_PARAMETERS}
    return {
        **tool,
        "function": {**function} | {k: function.get(k) or v for k, v in defaults.items()},
    }


def _marked_call(call: Message, marker: str) -> Message:
    arguments = call.get("function", {}).get("arguments") or {"key": None}
    marked = dict.fromkeys(arguments, marker) if isinstance(arguments, Mapping) else marker
    return {"type": "function", **call, "function": {"name": f"f{marker}", "arguments": marked}}


def _one_call_a_turn(message: Message, results: Sequence[Message]) -> Iterator[Message]:
    """Each result follows its own call, or else the first that is left."""
    calls = [*message["tool_calls"]]
    for result in results:
        if calls:
            own = next((c for c in calls if c.get("id") == result.get("tool_call_id")), calls[0])
            calls.remove(own)
            yield {**message, "tool_calls": [own]}
            message = {"role": "assistant", "content": []}
        yield result
    for call in calls:
        yield {**message, "tool_calls": [call]}
        message = {"role": "assistant", "content": []}


def _kind(message: Message) -> str:
    """Its role, or `call` for the assistant's calls. Roles that no probe has are `other`."""
    if (role := message["role"]) == "assistant" and "tool_calls" in message:
        return "call"
    return role if role in (*INSTRUCTIONS, "user", "assistant", "tool") else "other"


def _has_content(message: Message) -> bool:
    return any(part.get("text", "media").strip() for part in message["content"])


def _is_text(message: Message) -> bool:
    return all("text" in part for part in message["content"])


def _from_user(message: Message) -> Message:
    return {"role": "user", "content": message["content"]}


def _labelled(message: Message) -> Message:
    """Says whose words these are, in a turn that is someone else's."""
    label = text_part(f"[{message['role'].capitalize()} message]")
    return {**message, "content": joined_parts([label], message["content"], "\n")}


def _with_thought(message: Message, *more: str | None) -> Message:
    texts = message.get(REASONING_KEYS[0]), *more
    thought = "\n".join(text for text in texts if text and isinstance(text, str))
    return {**message, **dict.fromkeys(REASONING_KEYS, thought)} if thought else message


def _joined(first: Message, second: Message) -> Message:
    """The turn keeps the first one's role."""
    content = joined_parts(first["content"], second["content"])
    return _with_thought({**second, **first, "content": content}, second.get(REASONING_KEYS[0]))
