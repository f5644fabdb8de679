"""A cursor over an answer that is still being written.

A parser is a generator that reads from the cursor, and yields whenever it needs more text. It never
sees where the chunks end, so a stream's pieces always join to the reply that one chunk would give.
"""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeAlias, TypeVar

from foveal.requests.detokenizer import overlap

T = TypeVar("T")
Parser: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

SPACE = re.compile(r"\s*")


class Cut(Exception):
    """The answer was cut off within markup, which is dropped."""


@dataclass
class Call:
    """A tool call, or in a stream a part of one. Only the first part has the name."""

    index: int
    name: str = ""
    arguments: str = ""  # JSON.


@dataclass
class Piece:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class Reader:
    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.is_last = self.is_cut = False
        self.piece, self.calls = Piece(), 0

    # What a parser has found

    def reasoning(self, text: str) -> None:
        self.piece.reasoning += text

    def content(self, text: str) -> None:
        self.piece.content += text

    def call(self, name: str) -> None:
        self.piece.calls.append(Call(self.calls, name))
        self.calls += 1

    def arguments(self, text: str) -> None:
        if text and not self.piece.calls:
            self.piece.calls.append(Call(self.calls - 1))
        if text:
            self.piece.calls[-1].arguments += text

    # Reading

    def peek(self, *options: str) -> Parser[str]:
        """Returns the first option that comes next, or "" if none does."""
        for option in options:
            while len(self.text) - self.at < len(option) and option.startswith(
                self.text[self.at :]
            ):
                if self.is_cut:
                    raise Cut
                if self.is_last:
                    break
                yield
            if self.text.startswith(option, self.at):
                return option
        return ""

    def accept(self, *options: str) -> Parser[str]:
        """Passes over whitespace and one of the options. If none follows, nothing is passed."""
        start = self.at
        yield from self.run(SPACE)
        option = yield from self.peek(*options)
        self.at = self.at + len(option) if option else start
        return option

    def expect(self, *parts: str) -> Parser[bool]:
        for part in parts:
            if not (yield from self.accept(part)):
                return False
        return True

    def take(self, count: int) -> Parser[str]:
        """Returns fewer characters only at the end of the answer."""
        while len(self.text) - self.at < count and not self.is_last:
            yield
        taken = self.text[self.at : self.at + count]
        self.at += len(taken)
        return taken

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Parser[str]:
        """Reads for as long as a pattern of the form `[...]*` matches."""
        start = self.at
        while match := characters.match(self.text, self.at):
            self.at = match.end()
            if sink:
                sink(match[0])
            if self.at < len(self.text) or self.is_last:
                break
            yield
        return self.text[start : self.at]

    def until(self, markers: tuple[str, ...], sink: Sink, trims: bool = True) -> Parser[str]:
        """Gives the sink the text before the first marker, and returns that, or "" at the end.

        The cursor stays before the marker, and if it `trims`, before the whitespace before that.
        """
        while True:
            found = _any_of(markers).search(self.text, self.at)
            text = self.text[self.at : found.start() if found else None]
            held = 0 if found else max((overlap(text, marker) for marker in markers), default=0)
            is_done = not found and self.is_last and not (self.is_cut and held)
            if not is_done:
                text = text[: len(text) - held]
                text = text.rstrip() if trims and markers else text
            sink(text)
            self.at += len(text)
            if found or is_done:
                return found[0] if found else ""
            if self.is_cut:
                raise Cut
            yield


@lru_cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
