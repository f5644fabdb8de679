"""The fields of a transcription's form, which come as texts and are converted."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from foveal.protocols.bodies import Envelope, Text, Texts
from foveal.protocols.errors import APIError
from foveal.speech.options import SpeechOptions
from foveal.utils.notices import warn_once

LISTS = ("timestamp_granularities", "include", "keywords", "languages")
TIMED = ("srt", "vtt", "verbose_json")
# These are vLLM's further fields, and go to SamplingParams as they are.
SAMPLING = {"seed", "top_p", "top_k", "min_p"} | {
    f"{kind}_penalty" for kind in ("frequency", "presence", "repetition")
}
REFUSED = (
    *("chunking_strategy[", "known_speaker", "to_language", "hotwords", "max_completion_tokens"),
    *("use_beam_search", "beam_size", "vllm_xargs"),
)


class TranscriptionBody(Envelope):
    file: Annotated[bytes, Field(repr=False, json_schema_extra={"format": "binary"})]
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    language: Text | None = None
    languages: Texts = []
    prompt: Annotated[str, Field(max_length=1 << 16)] = ""
    keywords: Texts = []
    temperature: float = 0
    timestamp_granularities: list[Literal["word", "segment"]] = []
    include: list[Literal["logprobs"]] = []
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"
    vad: bool = True
    priority: int = 0
    seed: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None

    @classmethod
    def of_form(cls, form: Iterable[tuple[str, str | bytes]]) -> Self:
        """A list's field is repeated, with brackets or without. An empty field counts as absent."""
        fields: dict[str, Any] = {}
        for given, value in form:
            name = given.removesuffix("[]")
            if name == "file" and isinstance(value, str):
                raise APIError("file must be an upload; with curl, write -F file=@NAME", name)
            if value == "":
                continue
            if name in LISTS:
                fields.setdefault(name, []).append(value)
            elif fields.setdefault(name, value) != value:
                raise APIError(f"{name[:200]} is given twice with different values", name[:200])
        return cls.of(fields)

    @model_validator(mode="after")
    def _vet(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name.startswith(REFUSED) and value not in ("false", "False"):
                raise APIError(f"{name[:200]} is not supported", name[:200])
            warn_once("a request has the unknown field %a, which is ignored", name)
        if self.language and self.languages:
            raise APIError("language cannot go with languages", "languages")
        for name, formats in (
            ("timestamp_granularities", ["verbose_json"]),
            ("include", ["json"]),
            ("stream", ["json", "text"]),
        ):
            if getattr(self, name) and self.response_format not in formats:
                raise APIError(f"{name} needs the response_format {' or '.join(formats)}", name)
        return self

    @property
    def options(self) -> SpeechOptions:
        language = self.language or ",".join(self.languages) or None
        prompt = " ".join(filter(None, [", ".join(self.keywords), self.prompt]))
        return SpeechOptions(language, self.translates, prompt, self.temperature, self.vad)

    @property
    def translates(self) -> bool:
        return False

    @property
    def timed_format(self) -> str | None:
        return self.response_format if self.response_format in TIMED else None

    @property
    def sampling(self) -> dict[str, Any]:
        return self.model_dump(include=SAMPLING, exclude_none=True)


class TranslationBody(TranscriptionBody):
    @property
    def translates(self) -> bool:
        return True
