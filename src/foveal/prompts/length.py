"""Bounds a prompt's text before it is copied or tokenized, which takes many times its memory."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from foveal.errors import InputError
from foveal.media.limits import CHARACTERS

MAX_DEPTH = 200  # A request's JSON body has the same limit.
PIECE_CHARACTERS = 1 << 16
TOKENS_PER_CUT = 256  # Cutting a text in two adds fewer tokens than this, even inside a long token.
USUAL_CHARACTERS_PER_TOKEN = 8  # Ordinary text has fewer, so a longer prompt may well not fit.


class Start(NamedTuple):
    characters: int
    tokens: int  # It has at least this many.


def overflow(max_length: int, problem: str) -> InputError:
    """Builds the context-length error. Clients recognize it by OpenAI's opening words."""
    return InputError(
        f"This model's maximum context length is {max_length} tokens. However, {problem}"
    )


def overflowing_start(
    text: str, encode: Callable[[str], list[int]], max_length: int
) -> Start | None:
    """Tokenizes a huge text piece by piece, until that much of it surely fills the context."""
    if len(text) <= max(PIECE_CHARACTERS, USUAL_CHARACTERS_PER_TOKEN * max_length):
        return None
    least = 0
    for start in range(0, len(text), PIECE_CHARACTERS):
        least += len(encode(text[start : start + PIECE_CHARACTERS])) - TOKENS_PER_CUT
        if least >= max_length:
            return Start(start + PIECE_CHARACTERS, least)
    return None


def require_bounded(value: object) -> None:
    """Limits the characters and the depth of nested strings. Other values count as one each."""
    most, total = CHARACTERS.value, 0
    level = [value]
    for _ in range(MAX_DEPTH + 2):  # The outermost lists are the caller's own.
        inside: list[object] = []
        for item in level:
            if isinstance(item, str):
                total += len(item)
            elif isinstance(item, Mapping):
                inside += [*item.keys(), *item.values()]
            elif isinstance(item, list | tuple):
                inside += item
            if total + len(inside) > most:
                CHARACTERS.require(total + len(inside), f"the text has over {most} characters")
        if not (level := inside):
            return
        total += len(level)
    raise InputError(f"the messages or tools nest more than {MAX_DEPTH} levels deep")
