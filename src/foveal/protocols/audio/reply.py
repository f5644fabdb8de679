"""A transcript as OpenAI's API sends it: whole in any format, or as the events of a stream."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from foveal.prompts.tokenizer import Tokenizer
from foveal.protocols.audio.body import TranscriptionBody
from foveal.speech.formats import FORMATS, segment_fields
from foveal.speech.transcript import Passage, spaced


class Reply:
    def __init__(self, body: TranscriptionBody, tokenizer: Tokenizer, seconds: float) -> None:
        self._body, self._tokenizer, self._seconds = body, tokenizer, seconds
        self._passages: list[Passage] = []
        self._text = ""

    def add(self, passage: Passage) -> dict[str, Any]:
        """Returns the passage's event."""
        self._passages.append(passage)
        self._text += (delta := spaced(self._text, passage.text))
        return {"type": "transcript.text.delta", "delta": delta} | self._about([passage])

    def last_event(self) -> dict[str, Any]:
        return {"type": "transcript.text.done"} | self._fields()

    def whole(self) -> dict[str, Any] | tuple[str, str]:
        """A JSON object, or a text and its media type."""
        name = self._body.response_format
        if name == "text":
            return f"{self._text}\n", "text/plain"
        if name in ("srt", "vtt"):
            form = FORMATS[name]()
            return form.opening() + "".join(map(form.passage, self._passages)), form.MEDIA_TYPE
        usage = {"usage": {"type": "duration", "seconds": math.ceil(self._seconds)}}
        return self._fields() | (self._verbose() if name == "verbose_json" else {}) | usage

    def _fields(self) -> dict[str, Any]:
        languages = [{"code": code} for code in self._languages()]
        return {"text": self._text, "languages": languages} | self._about(self._passages)

    def _verbose(self) -> dict[str, Any]:
        translates = self._body.translates
        found = (segment for passage in self._passages for segment in segment_fields(passage))
        segments: list[dict[str, Any]] = [
            {"id": number} | segment for number, segment in enumerate(found)
        ]
        words = [word for segment in segments for word in segment.pop("words")]
        return {
            "task": "translate" if translates else "transcribe",
            "language": "en" if translates else next(iter(self._languages()), ""),
            "duration": round(self._seconds, 3),
            "segments": segments,
            **({"words": words} if "word" in self._body.timestamp_granularities else {}),
        }

    def _languages(self) -> list[str]:
        """Those that are spoken, with the most spoken first."""
        counts = Counter(passage.language for passage in self._passages for _ in passage.words)
        return [code for code, _ in counts.most_common() if code]

    def _about(self, passages: list[Passage]) -> dict[str, Any]:
        problems = [passage.problem for passage in passages if passage.problem]
        logprobs = {"logprobs": [*self._logprobs(passages)]} if self._body.include else {}
        return logprobs | ({"problems": problems} if problems else {})

    def _logprobs(self, passages: list[Passage]) -> Iterable[dict[str, Any]]:
        for word in (word for passage in passages for word in passage.words):
            for id_, logprob in zip(word.tokens, word.logprobs, strict=True):
                data = [*self._tokenizer.token_bytes(id_)]
                yield {"token": self._tokenizer.text_of(id_), "bytes": data, "logprob": logprob}
