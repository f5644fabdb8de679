"""Turns a window of sound into Whisper's log-mel spectrogram."""

from typing import Any

from foveal.errors import InputError
from foveal.media.audio import SAMPLE_RATE
from foveal.media.spectrogram import HOP, WHISPER_FRAME, Spectrogram, whisper_features
from foveal.models.files import ModelFiles
from foveal.models.processor import Item, Placeholder, Processor
from foveal.models.whisper.decoding import token_id
from foveal.models.whisper.model import STRIDE
from foveal.models.whisper.recipe import read_recipe
from foveal.utils.arrays import Floats


class WhisperProcessor(Processor):
    cross_attends = True

    def __init__(self, files: ModelFiles) -> None:
        self.placeholders, self.speech = {"audio": Placeholder("")}, read_recipe(files)
        self._bins = files.config.count("num_mel_bins")
        self._tokens = files.config.width("max_source_positions")
        self._samples = self._tokens * STRIDE * HOP
        self._start = token_id(files, "startoftranscript")
        fixed = {"sampling_rate": SAMPLE_RATE, "hop_length": HOP, "n_fft": WHISPER_FRAME}
        for key, value in (fixed | {"dither": 0, "feature_size": self._bins}).items():
            files.preprocessor.require(key, value)

    def decoder_prompt(self, ids: list[int]) -> list[int]:
        return ids if self._start in ids else [self._start, *ids]

    def slots(self, modality: str, item: Item) -> int:
        return self._tokens

    def process_audio(self, samples: Floats, options: Any) -> Item:
        self._require_fit(len(samples))
        return Item("", (Spectrogram(whisper_features(samples, self._bins, self._samples)),))

    def dummy_audio(self, options: Any, length: int | None) -> Item:
        self._require_fit(length or 0)
        return Item("", (Spectrogram.blank(self._samples // HOP, self._bins),))

    def _require_fit(self, samples: int) -> None:
        if samples > self._samples:
            raise InputError(
                f"it is longer than the {self._samples / SAMPLE_RATE:g} seconds that Whisper hears "
                "at once. For a longer recording, use `foveal transcribe` or "
                "/v1/audio/transcriptions"
            )
