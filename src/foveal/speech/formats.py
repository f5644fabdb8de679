"""Writes a transcript passage by passage, for a file or a reply. Each format has its class."""

import html
import json
import math
from collections.abc import Sequence
from itertools import count
from typing import Any, ClassVar

from foveal.speech.segments import SENTENCE_END, lines_of, segments_of
from foveal.speech.transcript import Passage, Word, compression_ratio, spaced, text_of

READING_SECONDS = 1  # A subtitle stays for this long, unless the next one comes sooner.
UNFINISHED = "This transcript is not finished. The same command resumes it."


class Text:
    """A paragraph ends where a passage ends with its sentence."""

    SUFFIX: ClassVar[str] = ".txt"
    MEDIA_TYPE: ClassVar[str] = "text/plain"

    def __init__(self) -> None:
        self._last = ""

    def opening(self) -> str:
        return ""

    def passage(self, passage: Passage) -> str:
        before, self._last = self._last, passage.text
        return f"\n\n{self._last}" if SENTENCE_END.search(before) else spaced(before, self._last)

    def ending(self, is_finished: bool = True) -> str:
        return "\n" * bool(self._last) + f"\n[{UNFINISHED}]\n" * (not is_finished)


class Srt(Text):
    SUFFIX = ".srt"

    def __init__(self) -> None:
        self._numbers = count(1)

    def passage(self, passage: Passage) -> str:
        segments = [*segments_of(passage.words)]
        limits = [*(words[0].start for words in segments[1:]), passage.end]
        return "".join(map(self._cue, segments, limits))

    def ending(self, is_finished: bool = True) -> str:
        return ""

    def _cue(self, words: Sequence[Word], limit: float) -> str:
        start = words[0].start
        end = max(words[-1].end, min(start + READING_SECONDS, limit), start + 0.001)
        return self._written(start, end, "\n".join(map(text_of, lines_of(words))))

    def _written(self, start: float, end: float, text: str) -> str:
        times = f"{clock(start)} --> {clock(end)}".replace(".", ",")
        return f"{next(self._numbers)}\n{times}\n{text}\n\n"


class Vtt(Srt):
    SUFFIX, MEDIA_TYPE = ".vtt", "text/vtt"

    def opening(self) -> str:
        return "WEBVTT\n\n"

    def ending(self, is_finished: bool = True) -> str:
        return f"NOTE {UNFINISHED}\n" * (not is_finished)

    def _written(self, start: float, end: float, text: str) -> str:
        return f"{clock(start)} --> {clock(end)}\n{html.escape(text, quote=False)}\n\n"


class Json(Text):
    SUFFIX = ".json"

    def __init__(self) -> None:
        self._count = 0

    def opening(self) -> str:
        return '{"segments": ['

    def passage(self, passage: Passage) -> str:
        text = ""
        for segment in segment_fields(passage):
            fields = json.dumps({"id": self._count} | segment, ensure_ascii=False)
            text += "," * bool(self._count) + f"\n{fields}"
            self._count += 1
        return text

    def ending(self, is_finished: bool = True) -> str:
        return f'\n], "is_finished": {json.dumps(is_finished)}}}\n'


FORMATS: dict[str, type[Text]] = {"txt": Text, "srt": Srt, "vtt": Vtt, "json": Json}


def segment_fields(passage: Passage) -> list[dict[str, Any]]:
    """OpenAI's fields, of which those after `tokens` describe the whole window."""
    shared = {
        "seek": round(passage.start * 100),
        "temperature": passage.temperature,
        "avg_logprob": passage.avg_logprob,
        "compression_ratio": round(compression_ratio(passage.text), 3),
        "no_speech_prob": passage.no_speech_prob,
        "language": passage.language,
        "problem": passage.problem,
    }
    return [
        {
            "start": words[0].start,
            "end": words[-1].end,
            "text": "".join(word.text for word in words),
            "words": [*map(_word_fields, words)],
            "tokens": [token for word in words for token in word.tokens],
            **shared,
        }
        for words in segments_of(passage.words)
    ]


def clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def _word_fields(word: Word) -> dict[str, Any]:
    probability = sum(map(math.exp, word.logprobs)) / max(len(word.logprobs), 1)
    times = {"start": word.start, "end": word.end}
    return {"word": word.text.strip(), **times, "probability": round(probability, 4)}
