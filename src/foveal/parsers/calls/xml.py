"""The format of Qwen3.5 and Qwen3-Coder, in which only the schema tells a string from a number."""

import ast
import json
import re
from typing import Any

from foveal.constraints.schemas import SchemaRules, alternatives
from foveal.constraints.translation import lark_string
from foveal.parsers.arguments import escaped
from foveal.parsers.calls.base import close
from foveal.parsers.calls.json_calls import HermesFormat, read_objects
from foveal.parsers.reader import Parser, Reader, Sink
from foveal.prompts.tools import CALL_CLOSE

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
VALUE_ENDS = f"\n{PARAMETER_END}", PARAMETER_END, f"\n{FUNCTION_END}\n{CALL_CLOSE}"
IN_TAG = re.compile(r"[^<>\n]*")
TYPES = {
    "object": dict,
    "array": list,
    "boolean": bool,
    "null": type(None),
    "integer": int,
    "number": float,
}


class XmlFormat(HermesFormat):
    """<tool_call> <function=NAME> <parameter=KEY> value </parameter> </function> </tool_call>"""

    def _read_calls(self, reader: Reader) -> Parser[None]:
        if not (yield from reader.accept(FUNCTION)):  # These models sometimes fall back on JSON.
            yield from read_objects(reader, (self.opener, CALL_CLOSE))
        elif name := (yield from reader.run(IN_TAG)).strip():
            is_named = yield from reader.accept(">")
            if tag := is_named and (yield from reader.accept(PARAMETER, FUNCTION_END)):
                reader.call(name)
                yield from self._read_parameters(reader, name, tag)
        yield from close(reader, CALL_CLOSE)

    def _read_parameters(self, reader: Reader, name: str, tag: str) -> Parser[None]:
        schema = (name in self._functions and self._functions[name].parameters) or {}
        properties, comma = schema.get("properties"), ""
        reader.arguments("{")
        while tag == PARAMETER:
            key = (yield from reader.run(IN_TAG)).strip()
            yield from reader.accept(">\n", ">")
            reader.arguments(f'{comma}"{escaped(key)}": ')
            own = properties.get(key) if isinstance(properties, dict) else None
            kinds = (
                {"string"} if own is None else {a.get("type") for a in alternatives(own, schema)}
            )
            tag, comma = (yield from _read_value(reader, kinds)), ", "
        reader.arguments("}" * bool(tag))

    def _call(self, name: str, schema: dict[str, Any], rules: SchemaRules) -> str:
        end = f"\n{PARAMETER_END}\n"

        def value(own: Any) -> str:
            terms = (
                rules.string(each, "", end)
                if each.get("type") == "string"
                else f"{rules.json(each)} {lark_string(end)}"
                for each in rules.alternatives(own)
            )
            return f"({' | '.join(terms)})"

        def parameter(key: str | None, own: Any) -> str:
            tag = lark_string(f"{PARAMETER}{key}>\n") if key else rf"/{PARAMETER}[\w.-]+>\n/"
            return f"{tag} {value(own)}"

        opening = lark_string(f"{FUNCTION}{name}>\n")
        return f"{opening} {rules.members(schema, parameter, '')} {lark_string(FUNCTION_END)}"


def _read_value(reader: Reader, kinds: set[Any]) -> Parser[str]:
    """A string is streamed, and any other value is read whole. Returns the tag that follows."""
    nulls = (word + end for word in ("null", "None") for end in VALUE_ENDS if "null" in kinds)
    if kinds - {"null"} == {"string"} and not (yield from reader.peek(*nulls)):
        reader.arguments('"')
        tag = yield from _read_text(reader, lambda text: reader.arguments(escaped(text)))
        reader.arguments('"' * bool(tag))
        return tag
    parts: list[str] = []
    if tag := (yield from _read_text(reader, parts.append)):
        reader.arguments(_as_json("".join(parts), kinds))
    return tag


def _read_text(reader: Reader, sink: Sink) -> Parser[str]:
    """A closing tag belongs to the value, unless the call goes on after it as a call does."""
    while end := (yield from reader.until(VALUE_ENDS, sink, trims=False)):
        reader.at += len(end) * end.endswith(PARAMETER_END)
        if tag := (yield from reader.accept(PARAMETER, FUNCTION_END)):
            return tag
        if reader.is_last and not reader.text[reader.at :].strip():
            return FUNCTION_END
        sink(end)
    return ""


def _as_json(text: str, kinds: set[Any]) -> str:
    """Qwen3.5's template shows values as Python does, and Qwen3.6's as JSON."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text.strip())
            fits = any(type(value) is TYPES.get(kind) for kind in kinds)
            if fits or "string" not in kinds or ("number" in kinds and type(value) is int):
                encoded = json.dumps(value, ensure_ascii=False, allow_nan=False)
                return encoded.encode(errors="backslashreplace").decode()  # Half a surrogate pair.
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return f'"{escaped(text)}"'
