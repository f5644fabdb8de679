"""What the formats of tool calls share: the text around the calls, and the outline of a grammar."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

from foveal.constraints.reasoning import ANY_TEXT, lark_literal, lark_text_up_to
from foveal.constraints.schemas import SchemaRules, Syntax
from foveal.constraints.translation import relaxed
from foveal.parsers.reader import SPACE, Parser, Reader
from foveal.prompts.tokenizer import Tokenizer
from foveal.utils.notices import warn_once

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
NOT_ENFORCED = "a tool that is not strict has the pattern %a, which cannot be enforced"
NAME = re.compile(r"[^\s\"\\<>(){}\[\]]*")


class Function(Protocol):
    name: str
    parameters: dict[str, Any] | None
    strict: bool | None


class CallFormat(ABC):
    """Reads and constrains the answers of one request."""

    opener = ""  # Without one, an answer is either all calls or all text.
    other_openers: tuple[str, ...] = ()  # What some models write in its place.
    other_markers: tuple[str, ...] = ()  # They must reach the parser, even as special tokens.
    syntax = Syntax()

    def __init__(self, tokenizer: Tokenizer, functions: Sequence[Function] = ()) -> None:
        self._tokenizer, self._functions = tokenizer, {f.name: f for f in functions}

    def read(self, reader: Reader) -> Parser[None]:
        """Reads the rest of the answer. Whatever does not begin as a call does stays text."""
        if not self.opener:
            yield from self._attempt(reader)
        while opener := (yield from reader.until(self._openers, reader.content)):
            start = reader.at
            yield from reader.accept(opener)
            if not (yield from self._attempt(reader)):
                reader.content(reader.text[start : reader.at])

    def grammar(
        self, functions: Sequence[Function], parallel: bool, otherwise: str | None, **options: Any
    ) -> str:
        """Returns a Lark grammar of calls. `otherwise` is the term for an answer with no call."""
        rules, terms = SchemaRules(self._tokenizer, self.syntax, options), []
        for function in functions:
            schema = {"type": "object"} | (function.parameters or NO_ARGUMENTS)
            if not function.strict:  # As in OpenAI's API, only a strict schema must hold in full.
                schema = relaxed(schema, partial(warn_once, NOT_ENFORCED))
            rules.begin(schema, bool(function.strict))
            terms.append(rules.named(self._call(function.name, schema, rules)))
        calls = [f"calls: {self._calls(parallel)}", f"call: {' | '.join(terms)}"]
        return "\n".join([*self._start(otherwise), *calls, *rules.lines])

    @abstractmethod
    def _read_calls(self, reader: Reader) -> Parser[None]:
        """Reads from just after an opener. It may stop anywhere, if it has found no call."""

    @abstractmethod
    def _calls(self, parallel: bool) -> str:
        """The term for all that follows the first opener, in which `call` is any one function."""

    @abstractmethod
    def _call(self, name: str, schema: dict[str, Any], rules: SchemaRules) -> str: ...

    @property
    def _openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers) if self.opener else ()

    def _attempt(self, reader: Reader) -> Parser[bool]:
        start, before = reader.at, reader.calls
        yield from self._read_calls(reader)
        if reader.calls == before:
            reader.at = start
            return False
        yield from reader.run(SPACE)
        return True

    def _start(self, otherwise: str | None) -> list[str]:
        if not self.opener:  # Text that began as a call does would be read as one.
            text = r"/\s*[^\s\[{](?s:.*)/" if otherwise == ANY_TEXT else otherwise
            return ["start: calls" + (f" | {text}" if text else "")]
        openers = {f"opener{i}": self._literal(text) for i, text in enumerate(self._openers)}
        rules = (
            lark_text_up_to(name, term) if otherwise == ANY_TEXT else f"{name}: {term}"
            for name, term in openers.items()
        )
        start = f"start: ({' | '.join(openers)}) calls"
        return [start + (f" | {otherwise}" if otherwise else ""), *rules]

    def _literal(self, text: str) -> str:
        return lark_literal(self._tokenizer, text)


def listed(parallel: bool) -> str:
    return '"[" call (", " call)* "]"' if parallel else '"[" call "]"'


def close(reader: Reader, closer: str) -> Parser[None]:
    """Passes over a closing marker, or over the start of one that the answer ends with."""
    if not (yield from reader.accept(closer)) and reader.is_last:
        is_begun = closer.startswith(reader.text[reader.at :].lstrip())
        reader.at = len(reader.text) if is_begun else reader.at
