"""Groups timed words into segments, each of which makes a subtitle that is easy to read."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from foveal.speech.transcript import Word, text_of

# A full stop after an initial or a title ends nothing.
SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(Mr|Ms|Dr|St))(?<!\bMrs)[.!?\u2026\u3002\uff01\uff1f\u061f\u0964]\W*$"
)
CLAUSE_END = re.compile(r"[,;:\u3001\uff0c\uff1b\u060c]\W*$")
LINE_COLUMNS, SEGMENT_SECONDS = 42, 7  # The broadcasters' limits. A subtitle has two such lines.
PAUSE_SECONDS = 1


def segments_of(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """A segment ends with its sentence or at a pause, and earlier if it would be too long."""
    first = 0
    for place, (word, following) in enumerate(pairwise(words), 1):
        if SENTENCE_END.search(word.text) or following.start - word.end >= PAUSE_SECONDS:
            yield from _shortened(words[first:place])
            first = place
    if words:
        yield from _shortened(words[first:])


def lines_of(words: Sequence[Word]) -> Sequence[Sequence[Word]]:
    is_short = len(words) == 1 or columns(words) <= LINE_COLUMNS
    return [words] if is_short else _divided(words, LINE_COLUMNS)


def columns(words: Sequence[Word]) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in ("W", "F")) for each in text_of(words))


def _shortened(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    fits = max(map(columns, lines_of(words))) <= LINE_COLUMNS
    if len(words) == 1 or (fits and words[-1].end - words[0].start <= SEGMENT_SECONDS):
        yield words
    else:
        for half in _divided(words, columns(words) * 3 // 4):
            yield from _shortened(half)


def _divided(words: Sequence[Word], most: int) -> tuple[Sequence[Word], Sequence[Word]]:
    """Divides after a clause if neither part is then over `most` columns, or else in the middle."""
    widths = [*accumulate(columns([word]) + word.text.startswith(" ") for word in words)]

    def cost(place: int) -> tuple[bool, int]:
        longer = max(widths[place - 1], widths[-1] - widths[place - 1])
        return not (longer <= most and CLAUSE_END.search(words[place - 1].text)), longer

    place = min(range(1, len(words)), key=cost)
    return words[:place], words[place:]
