"""Harmony, gpt-oss's format. An answer is messages, whose headers say what each one is."""

import re
from typing import Any

from foveal.constraints.reasoning import ANY_TEXT, CHANNEL, END, HAS_HEADER, MESSAGE, START, Thought
from foveal.constraints.schemas import SchemaRules
from foveal.constraints.translation import lark_string
from foveal.parsers.calls.base import CallFormat
from foveal.parsers.calls.json_calls import read_arguments
from foveal.parsers.reader import Parser, Reader

ENDS = END, "<|call|>", "<|return|>"
CONSTRAIN = "<|constrain|>"
RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]+)")


class HarmonyFormat(CallFormat):
    """<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}"""

    other_markers = CHANNEL, MESSAGE, END

    def read(self, reader: Reader) -> Parser[None]:
        return self._read_calls(reader)

    def _read_calls(self, reader: Reader) -> Parser[None]:
        return read_messages(reader, "possible", takes_calls=True)

    def _start(self, otherwise: str | None) -> list[str]:
        channel, message = self._literal(CHANNEL), self._literal(MESSAGE)
        start = f"start: {channel} calls"
        if otherwise == ANY_TEXT:  # A few words to the user may come before a call.
            restart = f'{self._literal(END)} {self._literal(START)} "assistant" {channel}'
            start = f'start: {channel} ("commentary" {message} {ANY_TEXT} {restart})? calls'
        final = f' | {channel} "final" {message} {otherwise}' if otherwise else ""
        return [HAS_HEADER, start + final]

    def _calls(self, parallel: bool) -> str:
        return "call"  # The token that ends a call ends the answer.

    def _call(self, name: str, schema: dict[str, Any], rules: SchemaRules) -> str:
        header = (
            f'{lark_string(f"commentary to=functions.{name} ")} {self._literal(CONSTRAIN)} "json"'
        )
        return f"{header} {self._literal(MESSAGE)} {rules.json(schema)}"


def read_messages(reader: Reader, thought: Thought, takes_calls: bool) -> Parser[None]:
    """The analysis channel is reasoning, as is a message to a built-in tool."""
    header, used = f"{CHANNEL}analysis" * (thought == "open"), set[bool]()
    has_header = thought == "possible" and (yield from reader.accept(CHANNEL, "to=", START))
    while True:
        if has_header:
            parts = [has_header]
            yield from reader.until((MESSAGE,), parts.append)
            yield from reader.accept(MESSAGE)
            header = "".join(parts)
        to, calls = RECIPIENT.search(header), reader.calls
        is_function = bool(to and to[1])
        if to and is_function and takes_calls:
            yield from read_arguments(reader, to[2], ENDS)
        is_thought = not is_function and bool(to or f"{CHANNEL}analysis" in header)
        sink = reader.reasoning if is_thought else reader.content
        if reader.calls == calls:
            sink("\n" * (is_thought in used))
            used.add(is_thought)
        if not (yield from reader.until(ENDS, sink if reader.calls == calls else bool, False)):
            return
        yield from reader.accept(*ENDS)
        if not (has_header := (yield from reader.accept(START, CHANNEL))):
            yield from reader.until((), reader.content)
            return
