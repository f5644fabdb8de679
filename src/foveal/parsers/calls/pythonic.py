"""Calls as a Python list, as Llama 3.2 and Llama 4 write them."""

from typing import Any

from foveal.constraints.schemas import SchemaRules, Syntax
from foveal.constraints.translation import lark_string
from foveal.parsers.arguments import transcode
from foveal.parsers.calls.base import NAME, CallFormat, listed
from foveal.parsers.reader import SPACE, Parser, Reader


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
            if not ((yield from reader.peek("(")) and name in self._functions):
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
