"""Bounds a prompt's text before it is copied or tokenized, which takes many times its memory."""

from collections.abc import Callable, Mapping

from foveal.errors import InputError
from foveal.media.limits import CHARACTERS

MAX_DEPTH = 200  # The same as in a request's body.
PIECE_CHARACTERS = 1 << 16
TOKENS_PER_CUT = 256  # More than cutting a text in two can add, even inside the longest token.
USUAL_CHARACTERS_PER_TOKEN = 8  # At most. A text with more is probably too long for the context.


def overflow(max_length: int, problem: str) -> InputError:
    """Clients know this error by OpenAI's first words, and then shorten the chat or fall back."""
    return InputError(
        f"This model's maximum context length is {max_length} tokens. However, {problem}"
    )


def require_may_fit(text: str, encode: Callable[[str], list[int]], max_length: int) -> None:
    """Counts a long text piece by piece, and only until it is certain that it cannot fit."""
    if len(text) <= max(PIECE_CHARACTERS, USUAL_CHARACTERS_PER_TOKEN * max_length):
        return
    least = 0
    for start in range(0, len(text), PIECE_CHARACTERS):
        least += len(encode(text[start : start + PIECE_CHARACTERS])) - TOKENS_PER_CUT
        if least >= max_length:
            raise too_long(max_length, f"over {least}")


def too_long(max_length: int, count: object) -> InputError:
    return overflow(
        max_length,
        f"the prompt has {count} tokens, but max_model_len is {max_length}, "
        "and that must leave room for the answer. Shorten the prompt",
    )


def require_bounded(value: object) -> None:
    """Of a string, or of a structure of strings. Any other value counts as one character."""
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
