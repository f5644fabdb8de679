"""The formats whose calls are JSON: Hermes', Mistral's, Llama 3's, Granite's and Phi's."""

import json
import re
from collections.abc import Container, Sequence
from typing import Any

from foveal.constraints.schemas import SchemaRules
from foveal.constraints.translation import lark_string
from foveal.parsers.arguments import transcode
from foveal.parsers.calls.base import NAME, CallFormat, Function, close, listed
from foveal.parsers.reader import SPACE, Parser, Reader
from foveal.prompts.tokenizer import Tokenizer
from foveal.prompts.tools import CALL_CLOSE, CALL_OPEN, LIST_CLOSE, LIST_OPEN

FUNCTOOLS = "functools"  # vLLM's own template for Phi-4-mini asks for this before a list of calls.
QUOTED = re.compile(r'[^"\\]*')


class HermesFormat(CallFormat):
    """<tool_call> {"name": ..., "arguments": ...} </tool_call>, as Qwen writes them too."""

    opener, other_markers = CALL_OPEN, (CALL_CLOSE,)

    def _read_calls(self, reader: Reader) -> Parser[None]:
        yield from read_objects(reader, (self.opener, CALL_CLOSE))
        yield from close(reader, CALL_CLOSE)

    def _calls(self, parallel: bool) -> str:
        body = rf'"\n" call "\n" {self._literal(CALL_CLOSE)}'
        return rf'{body} ("\n" {self._literal(self.opener)} {body})*' if parallel else body

    def _call(self, name: str, schema: dict[str, Any], rules: SchemaRules) -> str:
        return _object(name, "arguments", rules.json(schema))


class MistralFormat(CallFormat):
    """[TOOL_CALLS] and a JSON list of calls, or in later models [TOOL_CALLS]name[ARGS]{...}"""

    opener, other_markers = "[TOOL_CALLS]", ("[ARGS]",)

    def __init__(self, tokenizer: Tokenizer, functions: Sequence[Function] = ()) -> None:
        super().__init__(tokenizer, functions)
        self._is_listed = tokenizer.added_token_id("[ARGS]") is None

    def _read_calls(self, reader: Reader) -> Parser[None]:
        yield from reader.run(SPACE)
        if not (name := (yield from reader.run(NAME))):
            yield from read_objects(reader, [self.opener])
            return
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.run(NAME)
        if (yield from reader.accept("[ARGS]")):
            yield from read_arguments(reader, name, [self.opener])

    def _calls(self, parallel: bool) -> str:
        if self._is_listed:
            return listed(parallel)
        return f"call ({self._literal(self.opener)} call)*" if parallel else "call"

    def _call(self, name: str, schema: dict[str, Any], rules: SchemaRules) -> str:
        if self._is_listed:
            return _object(name, "arguments", rules.json(schema))
        return f"{lark_string(name)} {self._literal('[ARGS]')} {rules.json(schema)}"


class LlamaFormat(CallFormat):
    """{"name": ..., "parameters": ...} with no marker, so only a tool's name makes it a call."""

    def _read_calls(self, reader: Reader) -> Parser[None]:
        yield from reader.accept("<|python_tag|>")
        while (yield from _read_object(reader, (), self._functions)):
            yield from reader.accept(";", ",")

    def _calls(self, parallel: bool) -> str:
        return 'call ("; " call)*' if parallel else "call"

    def _call(self, name: str, schema: dict[str, Any], rules: SchemaRules) -> str:
        return _object(name, "parameters", rules.json(schema))


class GraniteFormat(CallFormat):
    """<|tool_call|> and a JSON list of calls, as Granite 3 writes them."""

    opener = LIST_OPEN
    other_openers: tuple[str, ...] = (CALL_OPEN,)  # Granite 3.1 writes this, despite its template.

    def _read_calls(self, reader: Reader) -> Parser[None]:
        yield from read_objects(reader, (self.opener, *self.other_markers))
        for closer in self.other_markers:
            yield from close(reader, closer)

    def _calls(self, parallel: bool) -> str:
        return " ".join([listed(parallel), *map(self._literal, self.other_markers)])

    def _call(self, name: str, schema: dict[str, Any], rules: SchemaRules) -> str:
        return _object(name, "arguments", rules.json(schema))


class PhiFormat(GraniteFormat):
    """Phi-4-mini closes the list with <|/tool_call|>."""

    other_openers = ()
    other_markers: tuple[str, ...] = (LIST_CLOSE,)

    def __init__(self, tokenizer: Tokenizer, functions: Sequence[Function] = ()) -> None:
        super().__init__(tokenizer, functions)
        if tokenizer.chat_template and tokenizer.template().uses(f"{FUNCTOOLS}["):
            self.opener, self.other_markers = FUNCTOOLS, ()


def read_objects(reader: Reader, stops: Sequence[str]) -> Parser[None]:
    """Reads one call, or a list of them."""
    is_list = yield from reader.accept("[")
    while (yield from _read_object(reader, stops)) and is_list:
        if (yield from reader.accept(",", "]")) != ",":
            return


def read_arguments(reader: Reader, name: str, stops: Sequence[str]) -> Parser[None]:
    """A call begins only with its arguments, or a client would run a cut one with none."""
    yield from reader.run(SPACE)
    if (yield from reader.peek("{")):
        reader.call(name)
        yield from transcode(reader, reader.arguments, stops)
    elif (yield from reader.accept("null", '""', '"{}"')):
        reader.call(name)
        reader.arguments("{}")


def _read_object(
    reader: Reader, stops: Sequence[str], names: Container[str] | None = None
) -> Parser[bool]:
    """The usual order of keys is streamed. Any other call is read whole. Tells if there is one."""
    start, before = reader.at, reader.calls
    if (yield from reader.expect("{", '"name"', ":", '"')):
        name = yield from reader.run(QUOTED)
        is_known = name and (names is None or name in names)
        if is_known and (yield from reader.expect('"', ",")):
            key = yield from reader.accept('"arguments"', '"parameters"')
            if key and (yield from reader.accept(":")):
                yield from read_arguments(reader, name, stops)
    if reader.calls > before:
        if (yield from reader.accept(",", "}")) == ",":  # Further keys, such as an id, are dropped.
            yield from transcode(reader, bool, stops, inside="}")
        return True
    reader.at, parts = start, list[str]()
    # With no marker before it, an object that begins otherwise is the answer itself.
    is_answer = names is not None and not (
        (yield from reader.accept("{")) and (yield from reader.accept('"name"', '"type"'))
    )
    reader.at = start
    if is_answer:
        return False
    yield from reader.run(SPACE)
    if (yield from reader.peek("{")):
        yield from transcode(reader, parts.append, stops)
    if (call := _as_call("".join(parts))) and (names is None or call[0] in names):
        reader.call(call[0])
        reader.arguments(call[1])
        return True
    if parts:
        yield from reader.peek(*stops, "}")  # If the answer was cut here, the rest is dropped.
    reader.at = start
    return False


def _as_call(text: str) -> tuple[str, str] | None:
    try:
        value = json.loads(text)
        arguments = value.get("arguments", value.get("parameters"))
        arguments = (
            json.loads(arguments or "{}", strict=False) if isinstance(arguments, str) else arguments
        )
        if (
            isinstance(name := value.get("name"), str)
            and name
            and isinstance(arguments, dict | None)
        ):
            return name, json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return None


def _object(name: str, key: str, arguments: str) -> str:
    opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
    return f'{lark_string(opening)} {arguments} "}}"'
