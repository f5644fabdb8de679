"""Calls in Python's syntax, as Llama 3.2, Llama 4, LFM2 and Olmo 3 write them."""

from typing import Any

from foveal.constraints.schemas import SchemaRules, Syntax
from foveal.constraints.translation import lark_string
from foveal.parsers.arguments import transcode
from foveal.parsers.calls.base import NAME, CallFormat, close, listed
from foveal.parsers.reader import SPACE, Parser, Reader
from foveal.prompts.tools import PYTHON_CLOSE, PYTHON_OPEN


class PythonicFormat(CallFormat):
    """[name(key=value), ...] with no marker, so only a tool's name makes it a call."""

    syntax = Syntax(true="True", false="False", null="None")

    def _read_calls(self, reader: Reader) -> Parser[None]:
        yield from reader.accept("<|python_start|>", "<|python_tag|>")
        more = yield from reader.accept("[")
        while more in ("[", ","):
            start = reader.at
            yield from reader.run(SPACE)
            name = yield from reader.run(NAME)
            is_call = name in self._functions or (name and self.opener)
            if not ((yield from reader.peek("(")) and is_call):
                reader.at = start
                break
            reader.call(name)
            yield from transcode(reader, reader.arguments)
            more = yield from reader.accept(",", "]")
        yield from reader.accept("]", "<|python_end|>")

    def _calls(self, parallel: bool) -> str:
        return listed(parallel)

    def _call(self, name: str, schema: dict[str, Any], rules: SchemaRules) -> str:
        def keyword(key: str | None, own: Any) -> str:
            return (
                f'{lark_string(key) if key else "/[A-Za-z_][A-Za-z0-9_]*/"} "=" {rules.value(own)}'
            )

        return f'{lark_string(f"{name}(")} {rules.members(schema, keyword, ", ")} ")"'


class Lfm2Format(PythonicFormat):
    """The same list, between two markers."""

    opener, other_markers = PYTHON_OPEN, (PYTHON_CLOSE,)

    def _read_calls(self, reader: Reader) -> Parser[None]:
        yield from super()._read_calls(reader)
        yield from close(reader, PYTHON_CLOSE)

    def _calls(self, parallel: bool) -> str:
        return f"{listed(parallel)} {self._literal(PYTHON_CLOSE)}"


class OlmoFormat(PythonicFormat):
    """<function_calls>, a line of name(key=value) for each call, and </function_calls>."""

    opener, other_markers = "<function_calls>", ("</function_calls>",)
    syntax = Syntax()  # The values are JSON.

    def _read_calls(self, reader: Reader) -> Parser[None]:
        while True:
            start = reader.at
            yield from reader.run(SPACE)
            if not ((name := (yield from reader.run(NAME))) and (yield from reader.peek("("))):
                break
            reader.call(name)
            yield from transcode(reader, reader.arguments, self.other_markers)
        reader.at = start
        yield from close(reader, *self.other_markers)

    def _calls(self, parallel: bool) -> str:
        calls = r'call ("\n" call)*' if parallel else "call"
        return f"{calls} {self._literal(*self.other_markers)}"
