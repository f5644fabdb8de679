"""Turns a call's arguments into JSON as they are written: from JSON, Python or Gemma's syntax."""

import json
import math
import re
from collections.abc import Sequence

from foveal.parsers.reader import SPACE, Parser, Reader, Sink

CLOSERS = {"{": "}", "[": "]", "(": "]"}
WORDS = {
    "true": "true",
    "True": "true",
    "false": "false",
    "False": "false",
    "null": "null",
    "None": "null",
}
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
BARE = re.compile(r"[^,:=\[\]{}()<\"']*")
PLAIN = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def transcode(
    reader: Reader, sink: Sink, stops: Sequence[str] = (), raw_quote: str = "", inside: str = ""
) -> Parser[None]:
    """Reads one object or list. An outermost parenthesis holds Python's keyword arguments.

    What has been sent cannot be taken back, so this is lenient: a bare word becomes a string, a
    last comma is dropped, and at one of the `stops` the open brackets are closed. Text between two
    `raw_quote` has no escapes. `inside` has the closers of the brackets that are open already.
    """
    open_ = list(inside)
    comma, is_key = "", False
    while True:
        yield from reader.run(SPACE)
        if (yield from reader.peek(*stops)):
            sink("".join(reversed(open_)))
            return
        token = (yield from reader.accept(raw_quote)) if raw_quote else ""
        if not (token := token or (yield from reader.take(1))):
            return
        if token in ("}", "]", ")"):
            sink(open_.pop() if open_ else "")
        elif token not in (",", ":", "="):
            sink(comma)
            if token in CLOSERS:
                open_.append("}" if token == "(" and not open_ else CLOSERS[token])
                sink("{" if open_[-1] == "}" else "[")
            elif token in PLAIN or token == raw_quote:
                yield from _string(reader, sink, token)
            else:
                word = (token + (yield from reader.run(BARE))).rstrip()
                yield from reader.peek(",")  # A word that was cut is dropped.
                sink(f'"{escaped(word)}"' if is_key else _literal(word))
        elif token != ",":
            sink(": ")
        if not open_:
            return
        comma, is_key = ", " * (token == ","), token in (",", "{", "(") and open_[-1] == "}"


def _literal(word: str) -> str:
    is_number = NUMBER.fullmatch(word) and (
        word.lstrip("-").isdecimal() or math.isfinite(float(word))
    )
    return word if is_number else WORDS.get(word) or f'"{escaped(word)}"'


def _string(reader: Reader, sink: Sink, quote: str) -> Parser[None]:
    sink('"')
    if quote not in PLAIN:
        yield from reader.until((quote,), lambda text: sink(escaped(text)), trims=False)
        sink('"' * bool((yield from reader.accept(quote))))
        return
    while True:
        yield from reader.run(PLAIN[quote], lambda text: sink(escaped(text)))
        if (character := (yield from reader.take(1))) != "\\":
            sink('"' * bool(character))
            return
        sink((yield from _escape(reader)))


def _escape(reader: Reader) -> Parser[str]:
    kind, start = (yield from reader.take(1)), reader.at
    digits = yield from reader.take(HEX_DIGITS.get(kind, 0))
    if kind in HEX_DIGITS and re.fullmatch(f"[0-9a-fA-F]{{{HEX_DIGITS[kind]}}}", digits):
        code = int(digits, 16)
        return f"\\u{code:04x}" if code <= 0xFFFF else chr(min(code, 0x10FFFF))
    reader.at = start
    if kind in ("'", ""):
        return kind
    return "\\" + kind if kind in '"\\/bfnrt' else escaped("\\" + kind)
