"""SmolVLM2, which is Idefics3 with video: each frame is one tile, after its time in words."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from foveal.media.resizing import Size
from foveal.media.videos import MAX_FRAMES, SAMPLING_KEYS, FrameSampling, Video, clock, frame_times
from foveal.media.views import View
from foveal.models.files import ModelFiles
from foveal.models.idefics3.processor import Idefics3Processor, Options, first_size
from foveal.models.processor import Item, Placeholder

INTRO = "You are provided the following series of {} frames from a {} [H:MM:SS] video.\n"
SKIPPED_SECONDS = 1  # At each end of a long video.
UNITS = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
]
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


class SmolVLMProcessor(Idefics3Processor):
    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self.placeholders = {**self.placeholders, "video": Placeholder("<video>", self._slot)}
        settings = (
            files.video_preprocessor if files.video_preprocessor.values else files.preprocessor
        )
        sampling = settings.section("video_sampling")
        self._fps = sampling.positive("fps", settings.positive("fps", 1))
        self._most = sampling.size("max_frames", settings.size("num_frames", 64))
        # transformers reads `video_size` only where there is no `size`, so it enlarges most frames.
        size = (
            settings.section("size")
            if "size" in settings.values
            else sampling.section("video_size")
        )
        self._frame_edge = size.size("longest_edge", 4 * 364)

    def options(self, overrides: Mapping[str, Any]) -> Options:
        options = super().options({k: v for k, v in overrides.items() if k not in SAMPLING_KEYS})
        return options._replace(sampling=FrameSampling.read(overrides, self._fps))

    def process_video(self, video: Video, options: Options) -> Item:
        sampling = options.sampling
        assert sampling
        rate = video.rate or sampling.fps
        indices = self._choose_frames(video, sampling, rate)
        size = first_size(video.size, options._replace(size=self._frame_edge))
        frames = (frame.resize(size, self._filter) for frame in video.frames(indices))
        tiles = (frame.resize((self._tile, self._tile), self._filter) for frame in frames)
        views = [View(np.asarray(tile), self._normalization) for tile in tiles]
        times = frame_times(video, indices, rate)
        return self._video(views, times, round(video.count / rate, 6))

    def dummy_video(self, options: Options, size: Size, frames: int) -> Item:
        blank = View.blank((self._tile, self._tile), self._normalization)
        return self._video([blank] * frames, [0] * frames, 0)

    def _choose_frames(self, video: Video, sampling: FrameSampling, rate: float) -> list[int]:
        if not sampling.applies_to(video):
            return list(range(video.count))
        duration, first, last = video.count / rate, 0, video.count - 1
        count = sampling.num_frames or max(1, round(min(sampling.fps * duration, self._most)))
        if duration - 2 * SKIPPED_SECONDS > (sampling.num_frames or self._most) * sampling.fps:
            first, last = (
                int(SKIPPED_SECONDS * rate),
                min(int(video.count - SKIPPED_SECONDS * rate), last),
            )
        return sorted({*np.linspace(first, last, min(count, MAX_FRAMES), dtype=int).tolist()})

    def _video(self, views: Sequence[View], seconds: Sequence[float], duration: float) -> Item:
        intro = INTRO.format(in_words(len(views)), timedelta(seconds=int(duration)))
        frames = "".join(f"\nFrame from {clock(time)}:{self._layout(1, 1)}" for time in seconds)
        return Item(f"{intro}{frames}\n\n", tuple(views), frames=len(views))


def in_words(number: int) -> str:
    """Spells a number below a million in British English, as the model saw it in training."""
    for unit, name in ((1000, "thousand"), (100, "hundred")):
        if number >= unit:
            count, rest = divmod(number, unit)
            tail = (" and " if rest < 100 else ", ") + in_words(rest) if rest else ""
            return f"{in_words(count)} {name}{tail}"
    if number < len(UNITS):
        return UNITS[number]
    return TENS[number // 10 - 2] + (f"-{UNITS[number % 10]}" if number % 10 else "")
