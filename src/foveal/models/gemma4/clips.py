"""Cuts a recording into the clips that Gemma 4 hears, and makes their features and their layout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from foveal.media.audio import SAMPLE_RATE
from foveal.media.spectrogram import HOP, Spectrogram, mel_filters, mel_spectrogram
from foveal.models.files import ModelFiles
from foveal.models.gemma4.audio import HALVINGS
from foveal.models.languages import LANGUAGE_NAMES
from foveal.models.processor import Item
from foveal.models.speech_recipe import SpeechRecipe
from foveal.models.towers.subsampling import halved
from foveal.utils.arrays import Floats

CLIP = 30 * SAMPLE_RATE  # The longest that the model was trained on.
FRAME, FFT_LENGTH = 320, 512
FIXED = {
    "sampling_rate": SAMPLE_RATE, "frame_length_ms": 20, "hop_length_ms": 10,
    "frame_length": FRAME, "hop_length": HOP, "fft_length": FFT_LENGTH,
    "min_frequency": 0, "max_frequency": SAMPLE_RATE / 2, "input_scale_factor": 1,
    "preemphasis": 0, "dither": 0, "fft_overdrive": False,
    "per_bin_mean": None, "per_bin_stddev": None,
}  # fmt: skip


class Clips(ABC):
    def __init__(self, files: ModelFiles, width: int) -> None:
        self._width = width  # Of a frame's features.
        self.slot = files.token("audio_token_id", default="<|audio|>")
        self._start = files.token("boa_token_id", default="<|audio>")
        self._end = files.token("eoa_token_id", "eoa_token_index", default="<audio|>")
        self.recipe = SpeechRecipe(self._prompt, LANGUAGE_NAMES)

    def process(self, samples: Floats) -> Item:
        clips = np.split(samples, np.cumsum(_lengths(len(samples)))[:-1])
        return self._item([*map(self._features, clips)])

    def dummy(self, length: int | None) -> Item:
        frames = map(self._frames, _lengths(length or CLIP))
        return self._item([Spectrogram.blank(count, self._width) for count in frames])

    @abstractmethod
    def _frames(self, length: int) -> int: ...

    @abstractmethod
    def _tokens(self, frames: int) -> int: ...

    @abstractmethod
    def _features(self, clip: Floats) -> Spectrogram: ...

    def _item(self, views: Sequence[Spectrogram]) -> Item:
        slots = (self.slot * self._tokens(len(view.features)) for view in views)
        return Item("".join(self._start + run + self._end for run in slots), tuple(views))

    def _prompt(self, language: str | None, translates: bool, hint: str) -> str:
        """The instruction is the one on the model's card."""
        name = language and LANGUAGE_NAMES[language]
        spoken = f"{name} into {name} text" if name else "its original language"
        return (
            f"<|turn>user\nTranscribe the following speech segment in {spoken}.\n\n"
            "Follow these specific instructions for formatting the answer:\n"
            "* Only output the transcription, with no newlines.\n"
            "* When transcribing numbers, write the digits, i.e. write 1.7 and not one point "
            "seven, and write 3 instead of three."
            + (hint and f"\n* Spell names as they are spelled here: {hint}")
            + f"{self.slot}<turn|>\n<|turn>model\n"
        )


class MelClips(Clips):
    def __init__(self, files: ModelFiles, bins: int) -> None:
        settings = files.feature_extractor(FIXED | {"feature_size": bins})
        self._floor = np.float32(settings.positive("mel_floor", 1e-3))
        super().__init__(files, bins)

    def _frames(self, length: int) -> int:
        return max((length - 1) // HOP, 1)

    def _tokens(self, frames: int) -> int:
        return halved(frames, HALVINGS)

    def _features(self, clip: Floats) -> Spectrogram:
        """The first frame is centred on the first sample, and none reaches the last."""
        padded = np.pad(clip[:-1], (FRAME // 2, max(FRAME // 2 + 1 - len(clip), 0)))
        filters = mel_filters(self._width, FFT_LENGTH, "htk")
        mels = mel_spectrogram(padded, FRAME, FFT_LENGTH, filters, power=1)
        return Spectrogram(np.log(mels + self._floor, order="C"))


def _lengths(length: int) -> list[int]:
    """The clips are equally long, so that the last is no scrap."""
    count = math.ceil(length / CLIP)
    return [(length + number) // count for number in range(count)]
