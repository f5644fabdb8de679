"""What was heard: a passage for each window, and its words."""

import codecs
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, which put no spaces between words.
UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")


@dataclass
class Word:
    text: str  # With the space before it, and with its punctuation.
    tokens: list[int]
    logprobs: list[float]
    start: float = 0  # In seconds of the recording, if times were asked for.
    end: float = 0


@dataclass
class Passage:
    """The answer to one window."""

    start: float
    end: float
    language: str | None
    words: list[Word] = field(default_factory=list)
    temperature: float = 0
    avg_logprob: float = 0
    no_speech_prob: float = 0
    problem: str | None = None  # Why words may be missing.

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Passage":
        """Undoes `asdict`."""
        return replace(cls(**fields), words=[Word(**word) for word in fields["words"]])

    @property
    def text(self) -> str:
        return text_of(self.words)


def text_of(words: Iterable[Word]) -> str:
    return " ".join("".join(word.text for word in words).split())


def spaced(before: str, text: str) -> str:
    """The text, with the space that it needs to follow another."""
    needs_none = not (before and text) or (UNSPACED.match(before[-1]) and UNSPACED.match(text))
    return text if needs_none else f" {text}"


def compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))


def words_of(tokens: Iterable[tuple[int, bytes, float]]) -> list[Word]:
    """Joins ids, with their bytes and logprobs. In a script without spaces, a token is a word."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    words, piece = list[Word](), Word("", [], [])
    for id_, data, logprob in tokens:
        piece.text += decoder.decode(data)
        piece.tokens.append(id_)
        piece.logprobs.append(logprob)
        if decoder.getstate()[0]:  # The token ends inside a character.
            continue
        if words and not _begins_word(words[-1].text, piece.text):
            words[-1].text += piece.text
            words[-1].tokens += piece.tokens
            words[-1].logprobs += piece.logprobs
        else:
            words.append(piece)
        piece = Word("", [], [])
    return words


def _begins_word(before: str, text: str) -> bool:
    if not any(map(str.isalnum, before)) or not text:
        return False
    if text[0].isspace():  # French has a space before some closing marks.
        return not re.fullmatch(r"\s[?!:;\u00bb]+", text)
    return text[0].isalnum() and bool(UNSPACED.match(before[-1]) or UNSPACED.match(text))
