"""Audio: files, the soundtracks of video files, and arrays of samples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from foveal.errors import InputError
from foveal.media.audio import SAMPLE_RATE, Audio, all_samples, has_rate, load_audio
from foveal.media.images import is_array
from foveal.media.kinds import is_audio
from foveal.media.limits import Stall
from foveal.media.urls import decode_base64
from foveal.prompts.modalities.base import Decoded, Modality, Room, Source, Terms

if TYPE_CHECKING:
    from foveal.models.processor import Item, Processor

PADDING_SECONDS = 0.25  # A file's packets can hold this much that its decoder drops.


class Recordings(Modality):
    name, pool, unit = "audio", "audio", "a recording"
    parts: Mapping[str, str] = {kind: kind for kind in ("input_audio", "audio_url", "audio")}
    fields = ("data",)
    methods = ("process_audio", "dummy_audio")
    stall = Stall("VLLM_AUDIO_FETCH_TIMEOUT", 10)
    remedy = "Send a shorter recording, or use `foveal transcribe`, which takes long ones"
    hints = ("length",)  # In samples.

    @property
    def plural(self) -> str:
        return self.name

    def from_data(self, data: Any) -> list[Source]:
        """As in vLLM, a list of numbers is one recording, and the rows of an array are several."""
        if isinstance(data, Mapping) or (is_array(data) and data.ndim > 2):
            raise InputError("embeddings can stand for an image, but not for audio")
        if is_array(data):
            return [Source(row) for row in (data if data.ndim == 2 else [data])]
        if has_rate(data) or not isinstance(data, list | tuple):
            return [Source(data)]
        is_sample = data and not is_array(data[0]) and hasattr(data[0], "__float__")
        return [Source(data)] if is_sample else [Source(each) for each in data]

    def from_part(self, part: Mapping[str, Any]) -> list[Source]:
        """OpenAI's `input_audio` has bare base64. Its format is known from the content."""
        if "detail" in part:
            raise InputError("an audio part does not support 'detail'")
        given = part.get(self.parts[part["type"]])
        data = (given if isinstance(given, Mapping) else part).get("data")
        if not data:
            return super().from_part(part)
        content = decode_base64(data) if isinstance(data, str) and ":" not in data else data
        return [Source(content, strings_are_urls=True).labelled(part.get("uuid"))]

    def recognizes(self, head: bytes) -> bool:
        return is_audio(head)

    def read_file(self, data: bytes, name: str) -> tuple[dict[str, Any], str]:
        load_audio(data)
        return super().read_file(data, name)

    def decode(self, data: object, processor: Processor, terms: Terms, room: Room) -> Decoded:
        audio = load_audio(data)
        room(least_tokens(audio, processor, terms.options))
        return Decoded(
            audio.digest(), terms.options, lambda: heard(audio, processor, terms.options)
        )

    def dummy(self, processor: Processor, terms: Terms, hints: Mapping[str, int]) -> Item:
        return processor.dummy_audio(terms.options, hints.get("length"))


def least_tokens(audio: Audio, processor: Processor, options: Any) -> int:
    length = max(int((audio.seconds - PADDING_SECONDS) * SAMPLE_RATE), 1)
    return processor.slots(Recordings.name, processor.dummy_audio(options, length))


def heard(audio: Audio, processor: Processor, options: Any) -> Item:
    samples = all_samples(audio)
    return replace(processor.process_audio(samples, options), seconds=len(samples) / SAMPLE_RATE)
