"""Gemma 4's format, in which keys are bare, and strings lie unescaped between special tokens."""

from typing import Any

from foveal.constraints.schemas import SchemaRules, Syntax
from foveal.constraints.translation import lark_string
from foveal.parsers.arguments import transcode
from foveal.parsers.calls.base import NAME, CallFormat, close
from foveal.parsers.reader import Parser, Reader

CLOSER, QUOTE = "<tool_call|>", '<|"|>'


class GemmaFormat(CallFormat):
    """<|tool_call>call:NAME{key:value}<tool_call|>"""

    opener, other_markers = "<|tool_call>", (CLOSER, QUOTE)
    syntax = Syntax(raw_quote=QUOTE, comma=",", colon=":", sorts_keys=True)

    def _read_calls(self, reader: Reader) -> Parser[None]:
        if not (yield from reader.accept("call:")):
            return
        name = yield from reader.run(NAME)
        if (yield from reader.peek("{")) and name:
            reader.call(name)
            yield from transcode(reader, reader.arguments, (self.opener, CLOSER), QUOTE)
            yield from close(reader, CLOSER)

    def _calls(self, parallel: bool) -> str:
        body = f"call {self._literal(CLOSER)}"
        return f"{body} ({self._literal(self.opener)} {body})*" if parallel else body

    def _call(self, name: str, schema: dict[str, Any], rules: SchemaRules) -> str:
        return f"{lark_string(f'call:{name}')} {rules.value(schema)}"
