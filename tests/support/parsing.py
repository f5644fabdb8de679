"""Feeds an answer to a splitter, and joins its pieces as a client would."""

from typing import NamedTuple

from foveal.constraints.reasoning import THINK
from foveal.parsers.splitter import Splitter


class Whole(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: list = []  # noqa: RUF012


def split(chunks, thought, calls, markers=THINK, is_cut=False):
    """A string as `chunks` is fed character by character."""
    splitter, reasoning, content, found = Splitter(thought, calls, markers), "", "", []
    for number, text in enumerate(chunks, 1):
        piece = splitter.feed(text, number == len(chunks), is_cut)
        reasoning, content = reasoning + piece.reasoning, content + piece.content
        for call in piece.calls:
            found += [(call.name, "")] * bool(call.name)
            assert call.index == len(found) - 1
            found[-1] = found[-1][0], found[-1][1] + call.arguments
    return Whole(reasoning, content, found)
