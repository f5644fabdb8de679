"""How models write tool calls: reading them, and a grammar that allows only valid ones."""

import json
import re
import secrets
import string
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from foveal.constraints.reasoning import ANY_TEXT, lark_literal, lark_text_up_to
from foveal.constraints.translation import lark_schema, lark_string, relaxed
from foveal.prompts.tokenizer import Tokenizer
from foveal.prompts.tools import CALL_CLOSE, CALL_OPEN
from foveal.requests.detokenizer import overlap
from foveal.utils.notices import warn_once

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
NOT_ENFORCED = "a tool that is not strict has the pattern %a, which cannot be enforced"
_CALL_START = re.compile(
    r'[\[},\s]*\{\s*"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"(arguments|parameters)"\s*:\s*(?=\{)'
)
_DECODER = json.JSONDecoder(strict=False)


class Function(Protocol):
    name: str
    parameters: dict[str, Any] | None
    strict: bool | None


class Call(NamedTuple):
    name: str
    arguments: str  # JSON.

    def as_json(self) -> dict[str, Any]:
        # Mistral's models accept no other kind of id when it comes back.
        id_ = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return {"id": id_, "type": "function", "function": self._asdict()}


class CallFormat:
    """The format of Hermes and Qwen: <tool_call> {"name": ..., "arguments": ...} </tool_call>"""

    opener = CALL_OPEN

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def read(self, text: str, is_cut: bool = False) -> Iterator[Call | str]:
        """Yields calls and the text around them. A cut answer's unfinished markup is dropped."""
        while self.opener in text:
            before, _, after = text.partition(self.opener)
            try:
                calls, rest = self._read_one(after.lstrip())
            except (ValueError, RecursionError):
                if not is_cut or self.opener in after or not self._is_begun(after.lstrip()):
                    yield before + self.opener
                    text = after
                    continue
                calls, rest = self._read_begun(after.lstrip()), ""
            yield before.rstrip()
            yield from calls
            text = "" if CALL_CLOSE.startswith(rest.strip()) else rest.lstrip()
        cut_opener = overlap(text, self.opener) if is_cut else 0
        yield text[:-cut_opener].rstrip() if cut_opener else text

    def grammar(
        self, functions: Sequence[Function], parallel: bool, otherwise: str | None, **options: Any
    ) -> str:
        """Returns a Lark grammar of calls. `otherwise` is the term for an answer with no call."""
        opener = self._literal(self.opener)
        one = " | ".join(f"call_{number}" for number in range(len(functions)))
        rules = ["start: opener calls", f"opener: {opener}", f"calls: {self._calls(parallel)}"]
        if otherwise:
            rules[0] += f" | {otherwise}"
        if otherwise == ANY_TEXT:
            rules[1] = lark_text_up_to("opener", opener)
        rules.append(f"call: {one}")
        for number, function in enumerate(functions):
            schema = {"type": "object"} | (function.parameters or NO_ARGUMENTS)
            if not function.strict:  # As in OpenAI's API, only a strict schema must hold in full.
                schema = relaxed(schema, partial(warn_once, NOT_ENFORCED))
            rules.append(
                f"call_{number}: {self._call(function.name, lark_schema(schema, **options))}"
            )
        return "\n".join(rules)

    def _read_one(self, text: str) -> tuple[list[Call], str]:
        """Parses from just after an opener. Returns the calls there, and the text after them."""
        value, end = _DECODER.raw_decode(text)
        calls = [_as_call(item) for item in (value if isinstance(value, list) else [value])]
        if not calls:
            raise ValueError("no call")
        return calls, text[end:].lstrip().removeprefix(CALL_CLOSE)

    def _is_begun(self, text: str) -> bool:
        return text[:1] in "[{" and CALL_CLOSE not in text

    def _read_begun(self, text: str) -> list[Call]:
        """Parses the calls of a cut answer. As in OpenAI's API, the last one may be partial.

        A call whose arguments have not begun is left out, or a client would run it with none.
        """
        calls, end = [], 0
        while start := _CALL_START.match(text, end):
            call, end = _up_to_the_cut(start["name"], text, start.end())
            calls.append(call)
        return calls

    def _calls(self, parallel: bool) -> str:
        body = rf'"\n" call "\n" {self._literal(CALL_CLOSE)}'
        return rf'{body} ("\n" {self._literal(self.opener)} {body})*' if parallel else body

    def _call(self, name: str, arguments: str) -> str:
        opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
        return f'{lark_string(opening)} {arguments} "}}"'

    def _literal(self, text: str) -> str:
        return lark_literal(self._tokenizer, text)


class MistralFormat(CallFormat):
    """[TOOL_CALLS] and a JSON list of calls, or in later models [TOOL_CALLS]name[ARGS]{...}"""

    opener = "[TOOL_CALLS]"
    ARGUMENTS = "[ARGS]"

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self._is_listed = tokenizer.added_token_id(self.ARGUMENTS) is None

    def _read_one(self, text: str) -> tuple[list[Call], str]:
        if text.startswith(("[", "{")):
            return super()._read_one(text)
        name, marker, rest = text.partition(self.ARGUMENTS)
        if not marker or self.opener in name:
            raise ValueError("no arguments")
        arguments, end = _DECODER.raw_decode(rest := rest.lstrip())
        call = {"name": name.partition("[CALL_ID]")[0].strip(), "arguments": arguments}
        return [_as_call(call)], rest[end:]

    def _is_begun(self, text: str) -> bool:
        return True  # The opener is a special token, so it never occurs in plain text.

    def _read_begun(self, text: str) -> list[Call]:
        name, _, arguments = text.partition(self.ARGUMENTS)
        if text.startswith(("[", "{")) or not arguments.strip():
            return super()._read_begun(text)
        return [Call(name.partition("[CALL_ID]")[0].strip(), arguments.lstrip())]

    def _calls(self, parallel: bool) -> str:
        if self._is_listed:
            return '"[" call (", " call)* "]"' if parallel else '"[" call "]"'
        return f"call ({self._literal(self.opener)} call)*" if parallel else "call"

    def _call(self, name: str, arguments: str) -> str:
        if self._is_listed:
            return super()._call(name, arguments)
        return f"{lark_string(name)} {self._literal(self.ARGUMENTS)} {arguments}"


def call_format(tokenizer: Tokenizer, name: str | None) -> CallFormat | None:
    """Returns the named format, else the model's, or None if its template uses an unknown one."""
    if name == "mistral" or (not name and tokenizer.added_token_id(MistralFormat.opener)):
        return MistralFormat(tokenizer)
    has_template = tokenizer.chat_template or "tool_use" in tokenizer.templates
    template = tokenizer.template(tools=[]) if has_template else None
    teaches_another = template and template.uses("tools") and not template.uses(CALL_OPEN)
    return None if teaches_another and not name else CallFormat(tokenizer)


def _up_to_the_cut(name: str, text: str, start: int) -> tuple[Call, int]:
    """Returns the call whose arguments begin at `start`, and their end, which may be the cut."""
    try:
        _, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        end = len(text)
    return Call(name, text[start:end]), end


def _as_call(value: object) -> Call:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str) and value["name"]):
        raise ValueError("no name")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments or "{}")
    if not isinstance(arguments := {} if arguments is None else arguments, dict):
        raise ValueError("the arguments are not an object")
    return Call(value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
