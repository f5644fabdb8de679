"""How sure the model was of each value in a JSON answer, from the logprobs of its tokens.

Logprobs are taken after the grammar's mask, so a token that it forces has probability 1.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

from foveal.batch.lists import parse_json
from foveal.protocols.chat_completions.choices import FLOOR

Token: TypeAlias = Mapping[str, Any]  # An entry of a chat's `logprobs.content`.

TOP_LOGPROBS = 3  # Further alternatives hardly change a confidence.
TOKEN_BYTES = 256  # No alternative is compared with more of the answer than this.
# A string, which is a key if a colon follows; an empty list or object; or a number or a keyword.
VALUE = re.compile(rb'"(?:[^"\\]|\\.)*+"(?P<key>\s*:)?|\[\s*\]|\{\s*\}|(?P<bare>[^][{}",:\s]+)')


def confidences(text: str, tokens: Sequence[Token]) -> Any:
    """Returns the answer with each value replaced by its probability, or None if it is not JSON.

    A value that the grammar forced gets None, since the model had no say in it.
    """
    try:
        parse_json(text)
    except ValueError:
        return None
    written, answer = _Written(tokens), text.strip().encode()
    if (offset := written.text.rfind(answer)) < 0:  # A thought may come before the answer.
        return None

    def scored(value: re.Match[bytes]) -> bytes:
        if value["key"]:
            return value[0]
        found = written.probability(
            offset + value.start(), offset + value.end(), bool(value["bare"])
        )
        return b"null" if found is None else b"%.3f" % found

    return parse_json(VALUE.sub(scored, answer).decode())


def lowest(confidence: Any) -> float | None:
    """The least of all the confidences within a list or an object."""
    if not isinstance(confidence, dict | list):
        return confidence if isinstance(confidence, int | float) else None
    within = map(lowest, confidence.values() if isinstance(confidence, dict) else confidence)
    return min((each for each in within if each is not None), default=None)


class _Written:
    def __init__(self, tokens: Sequence[Token]) -> None:
        pieces = [bytes(token["bytes"]) for token in tokens]
        self.text, self._tokens = b"".join(pieces), tokens
        self._starts = [0, *accumulate(map(len, pieces))]

    def probability(self, start: int, end: int, is_bare: bool) -> float | None:
        """The product over a value's tokens. The model's choice of spacing does not count."""
        first = bisect_right(self._starts, start) - 1
        stop = bisect_left(self._starts, end + is_bare)  # Only the next token ends a number.
        quote = self.text.startswith(b'"', start)
        product, had_choice = 1.0, False
        for token, at in zip(self._tokens[first:stop], self._starts[first:stop], strict=False):
            before = _squeezed(self.text[at:start])
            rest = _squeezed(self.text[at : min(end, at + TOKEN_BYTES)])
            holds_content = start + quote < at + len(token["bytes"]) and at < end - quote
            agreeing, deciding = math.exp(token["logprob"]), 1.0
            for other in token["top_logprobs"]:
                if other["logprob"] == FLOOR or other["bytes"] == token["bytes"]:
                    continue
                spelling = _squeezed(bytes(other["bytes"]))
                if at <= start and before.startswith(spelling):  # It stops short of the value.
                    deciding -= math.exp(other["logprob"])
                elif _agrees(spelling, rest, is_bare):
                    agreeing += math.exp(other["logprob"])
                    had_choice |= (
                        holds_content  # The other values may be too unlikely to be listed.
                    )
                else:
                    had_choice = True
            product *= agreeing / deciding if agreeing < deciding else 1
        return product if had_choice else None


def _agrees(token: bytes, rest: bytes, is_bare: bool) -> bool:
    """Whether a token is another way to spell the rest of a value, or to begin to."""
    if token.startswith(rest):
        return not is_bare or token[len(rest) :][:1] in b",]}"
    # Where a token holds several digits, 12 is another number than 123, and not its beginning.
    splits_digits = rest[len(token) - 1 : len(token) + 1].isdigit()
    return bool(token) and rest.startswith(token) and not splits_digits


def _squeezed(text: bytes) -> bytes:
    return b"".join(text.split())
