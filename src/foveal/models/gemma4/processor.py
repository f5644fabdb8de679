"""Scales an image or a frame to the largest size that a budget of tokens allows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.errors import InputError
from foveal.media.resizing import Size, resize
from foveal.media.videos import MAX_FRAMES, SAMPLING_KEYS, FrameSampling, Video, clock, frame_times
from foveal.media.views import Normalization, View
from foveal.models.files import ModelFiles
from foveal.models.gemma4.audio import AudioConfig, optional_audio
from foveal.models.gemma4.clips import Clips, MelClips
from foveal.models.gemma4.model import BUDGETS, read_vision
from foveal.models.processor import Item, Placeholder, Processor
from foveal.utils import checks
from foveal.utils.arrays import Floats

BUDGET = "max_soft_tokens"
UNIT_RANGE = Normalization(1 / 255, (0.0,) * 3, (1.0,) * 3)
ASSUMED_FPS = 1.0


class Options(NamedTuple):
    image_tokens: int
    frame_tokens: int
    sampling: FrameSampling


class Gemma4Processor(Processor):
    def __init__(self, files: ModelFiles) -> None:
        vision, images, videos = (
            read_vision(files.config),
            files.preprocessor,
            files.video_preprocessor,
        )
        for settings in (images, videos):
            settings.require(BUDGET, *BUDGETS)
            settings.require("do_resize", True)
            for key in ("patch_size", "pooling_kernel_size"):
                settings.require(key, vision.size(key))
        self._cell = vision.count("patch_size") * vision.count("pooling_kernel_size")
        self._budgets = images.size(BUDGET, 280), videos.size(BUDGET, 70)
        self._frames = videos.size("num_frames", 32)
        self._start = files.token("boi_token_id", default="<|image>")
        self._end = files.token("eoi_token_id", default="<image|>")
        slots = {k: files.token(f"{k}_token_id", default=f"<|{k}|>") for k in ("image", "video")}
        if clips := self._read_clips(files):
            self._clips, slots["audio"], self.speech = clips, clips.slot, clips.recipe
        self.placeholders = {kind: Placeholder(slot) for kind, slot in slots.items()}
        self._normalization = self._read_normalization(files)
        self._resampling = files.resampling(Image.Resampling.BICUBIC)

    def options(self, overrides: Mapping[str, Any]) -> Options:
        given = checks.mapping("mm_processor_kwargs", overrides, [BUDGET, *SAMPLING_KEYS])
        budgets = self._budgets
        if given.get(BUDGET) is not None:
            checks.one_of(BUDGET, tokens := checks.integer(BUDGET, given[BUDGET], low=1), BUDGETS)
            budgets = tokens, tokens
        if given.keys().isdisjoint(("fps", "num_frames")):  # No rate means a fixed count.
            return Options(*budgets, FrameSampling.read(given, ASSUMED_FPS)._replace(fps=0))
        return Options(*budgets, FrameSampling.read(given, ASSUMED_FPS))

    def process(self, image: Image.Image, options: Options) -> Item:
        return self._image(self._view(image, self._fit(image.size, options.image_tokens)))

    def dummy(self, options: Options, size: Size | None) -> Item:
        strip = options.image_tokens * self._cell, self._cell
        fitted = self._fit(size, options.image_tokens) if size else strip
        return self._image(View.blank(fitted, self._normalization))

    def coarser(self, options: Options, level: int) -> Options:
        budget = BUDGETS[min(level, len(BUDGETS)) - 1]
        return options._replace(image_tokens=min(budget, options.image_tokens))

    def from_embeddings(
        self, embeddings: Floats, extras: Mapping[str, Any], options: Options
    ) -> Item:
        checks.mapping("a dict of image embeddings", extras, ["image_embeds"])
        if not 0 < len(embeddings) <= BUDGETS[-1]:
            raise InputError(
                f"it has {len(embeddings)} embeddings, but an image takes 1 to {BUDGETS[-1]}"
            )
        return Item(self._layout("image", len(embeddings)), embeddings=embeddings)

    def process_video(self, video: Video, options: Options) -> Item:
        sampling, count = options.sampling, video.count
        if sampling.applies_to(video):
            at_fps = max(1, int(count / (video.rate or sampling.fps or 1) * sampling.fps))
            usual = min(at_fps, MAX_FRAMES) if sampling.fps else self._frames
            count = min(sampling.num_frames or usual, count)
        indices = [i * video.count // count for i in range(count)]
        size = self._fit(video.size, options.frame_tokens)
        views = [self._view(frame, size) for frame in video.frames(indices)]
        return self._video(views, frame_times(video, indices, sampling.fps or ASSUMED_FPS))

    def dummy_video(self, options: Options, size: Size, frames: int) -> Item:
        blank = View.blank(self._fit(size, options.frame_tokens), self._normalization)
        return self._video([blank] * frames, [0] * frames)

    def process_audio(self, samples: Floats, options: Options) -> Item:
        return self._clips.process(samples)

    def dummy_audio(self, options: Options, length: int | None) -> Item:
        return self._clips.dummy(length)

    def _read_clips(self, files: ModelFiles) -> Clips | None:
        with optional_audio():
            audio = AudioConfig.of(files.config)
            return MelClips(files, audio.bins) if audio else None

    def _read_normalization(self, files: ModelFiles) -> Normalization:
        """The checkpoint's processor gives values from 0 to 1, which its model maps to -1 to 1."""
        scale, mean, std = files.normalization(UNIT_RANGE)
        halves = tuple(each / 2 for each in std)
        return Normalization(scale, tuple(np.add(mean, halves).tolist()), halves)

    def _fit(self, size: Size, tokens: int) -> Size:
        """A strip that is too thin gets one token across, and is squeezed to the budget."""
        cell = self._cell
        factor = math.sqrt(tokens * cell**2 / math.prod(size))
        columns, rows = (math.floor(factor * side / cell) for side in size)
        if not (columns and rows):
            long = min(max(size) // min(size), tokens)
            columns, rows = (long, 1) if columns else (1, long)
        return columns * cell, rows * cell

    def _view(self, image: Image.Image, size: Size) -> View:
        return View(np.asarray(resize(image, size, self._resampling)), self._normalization)

    def _image(self, view: View) -> Item:
        return Item(self._layout("image", math.prod(view.grid(self._cell))), (view,))

    def _video(self, views: Sequence[View], seconds: Sequence[float]) -> Item:
        frame = self._layout("video", math.prod(views[0].grid(self._cell)))
        text = " ".join(f"{clock(time)} {frame}" for time in seconds)
        return Item(text, tuple(views), frames=len(views))

    def _layout(self, modality: str, tokens: int) -> str:
        return self._start + self.placeholders[modality].slot * tokens + self._end
