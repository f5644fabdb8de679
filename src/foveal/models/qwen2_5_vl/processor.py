"""Resizes images and frames to between min_pixels and max_pixels, and gives M-RoPE positions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.errors import InputError
from foveal.media.resizing import Size, pad_to_aspect, padded_size
from foveal.media.videos import SAMPLING_KEYS, FrameSampling, Video
from foveal.media.views import View
from foveal.models.files import CLIP_NORMALIZATION, ModelFiles
from foveal.models.processor import Item, Placeholder, Processor, read_extras, require_count
from foveal.models.qwen2_5_vl.model import VisionConfig
from foveal.utils import checks
from foveal.utils.arrays import Array, Floats

MAX_ASPECT = 200
MAX_PIXELS = 1 << 26
MAX_TICK = 1 << 24  # Rotary angles take a position as a float32.

# How the authors sample a video file.
FPS = 2.0
MIN_FRAMES, MAX_FRAMES = 4, 768
MIN_FRAME_TOKENS, MAX_FRAME_TOKENS = 128, 768
MAX_VIDEO_TOKENS = 0.9 * 128_000


class Options(NamedTuple):
    min_pixels: int | None  # None is the checkpoint's limit, or the authors' for a video file.
    max_pixels: int | None
    sampling: FrameSampling


class QwenProcessor(Processor):
    def __init__(self, files: ModelFiles) -> None:
        self._config = c = VisionConfig.read(files.config)
        self._cell = c.tower.patch_size * c.merge  # The side of one token's pixels.
        start = files.token("vision_start_token_id", default="<|vision_start|>")
        end = files.token("vision_end_token_id", default="<|vision_end|>")
        self.placeholders = {}
        for modality in ("image", "video"):
            slot = files.token(f"{modality}_token_id", default=f"<|{modality}_pad|>")
            self.placeholders[modality] = Placeholder(slot, wrapped=start + slot + end)

        settings, size = files.preprocessor, files.preprocessor.section("size")
        settings.require("patch_size", c.tower.patch_size)
        settings.require("merge_size", c.merge)
        settings.require("temporal_patch_size", c.frames)
        settings.require("do_resize", True)
        self._min_pixels = settings.size("min_pixels", size.size("shortest_edge", 56 * 56))
        self._max_pixels = settings.size("max_pixels", size.size("longest_edge", 28 * 28 * 1280))
        self._normalization = files.normalization(CLIP_NORMALIZATION)
        self._resampling = files.resampling(Image.Resampling.BICUBIC)

    def options(self, overrides: Mapping[str, Any]) -> Options:
        spellings = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
        given = checks.mapping(
            "mm_processor_kwargs", overrides, [*spellings, "size", *SAMPLING_KEYS]
        )
        size = checks.mapping("size", given.get("size"), spellings.values())
        limits = {name: given.get(name, size.get(other)) for name, other in spellings.items()}
        least, most = (
            n if n is None else checks.integer(k, n, 1, MAX_PIXELS) for k, n in limits.items()
        )
        if least and most and least > most:
            raise InputError(f"min_pixels is {least}, which is more than max_pixels, {most}")
        return Options(least, most, FrameSampling.read(given, FPS))

    def process(self, image: Image.Image, options: Options) -> Item:
        size = self._fit(image.size, *self._limits(options))
        return self._item("image", [View(self._resized(image, size), self._normalization)])

    def process_video(self, video: Video, options: Options) -> Item:
        indices, fps = self._choose_frames(video, options.sampling)
        limits = (
            self._limits(options) if video.presampled else self._frame_limits(options, len(indices))
        )
        size, depth = self._fit(video.size, *limits), self._config.frames
        indices += indices[-1:] * (-len(indices) % depth)
        frames = (self._resized(frame, size) for frame in video.frames(indices))
        groups = zip(*[frames] * depth, strict=True)
        views = [View(np.stack(group), self._normalization) for group in groups]
        return self._item("video", views, seconds_per_view=depth / fps)

    def coarser(self, options: Options, level: int) -> Options:
        least, most = (min(level * self._cell**2, limit) for limit in self._limits(options))
        return options._replace(min_pixels=least, max_pixels=most)

    def from_embeddings(
        self, embeddings: Floats, extras: Mapping[str, Any], options: Options
    ) -> Item:
        meaning = "1, then the rows and the columns of patches"
        grid, merge = read_extras(extras, "image_grid_thw", meaning, 3), self._config.merge
        if not grid or grid[0] != 1 or grid[1] % merge or grid[2] % merge:
            raise InputError(
                f"its embeddings need a dict, whose image_grid_thw gives {meaning}, "
                f"in multiples of {merge}"
            )
        require_count(embeddings, math.prod(grid) // merge**2, f"an image_grid_thw of {grid}")
        patch = self._config.tower.patch_size
        blank = View.blank((grid[2] * patch, grid[1] * patch), self._normalization)
        return replace(self._item("image", [blank]), views=(), embeddings=embeddings)

    def dummy(self, options: Options, size: Size | None) -> Item:
        least, most = self._limits(options)
        strip = max(most // self._cell**2, 1) * self._cell, self._cell
        fitted = self._fit(size, least, most) if size else strip
        return self._item("image", [View.blank(fitted, self._normalization)])

    def dummy_video(self, options: Options, size: Size, frames: int) -> Item:
        depth = self._config.frames
        fitted = self._fit(size, *self._frame_limits(options, frames))
        return self._item(
            "video", [View.blank(fitted, self._normalization, depth)] * math.ceil(frames / depth)
        )

    def _limits(self, options: Options) -> tuple[int, int]:
        return options.min_pixels or self._min_pixels, options.max_pixels or self._max_pixels

    def _frame_limits(self, options: Options, frames: int) -> tuple[int, float]:
        """Returns a frame's least and most pixels. A longer video gets smaller frames."""
        token = self._cell**2
        most = options.max_pixels or max(MAX_FRAME_TOKENS * token, options.min_pixels or 0)
        least = options.min_pixels or min(MIN_FRAME_TOKENS * token, most)
        share = MAX_VIDEO_TOKENS * token / frames * self._config.frames
        return least, min(most, max(share, int(least * 1.05)))

    def _choose_frames(self, video: Video, sampling: FrameSampling) -> tuple[list[int], float]:
        """Picks frames evenly from the first to the last. Returns them and the resulting fps."""
        rate, depth = video.rate or sampling.fps, self._config.frames
        if not sampling.applies_to(video):
            return list(range(video.count)), rate
        at_fps = min(max(video.count / rate * sampling.fps, MIN_FRAMES), MAX_FRAMES)
        count = min(
            sampling.num_frames or int(min(at_fps, video.count)) // depth * depth or 1, video.count
        )
        indices = np.linspace(0, video.count - 1, count).round().astype(int)
        return indices.tolist(), count / video.count * rate

    def _fit(self, size: Size, least: int, most: float) -> Size:
        """Rounds a size to whole tokens, and rescales it if its area is outside the limits."""
        size, cell = padded_size(size, MAX_ASPECT), self._cell
        columns, rows = (round(side / cell) for side in size)
        if columns * rows * cell**2 > most:
            shrink = math.sqrt(math.prod(size) / most)
            columns, rows = (max(1, math.floor(side / shrink / cell)) for side in size)
        elif columns * rows * cell**2 < least:
            grow = math.sqrt(least / math.prod(size))
            columns, rows = (math.ceil(side * grow / cell) for side in size)
        return columns * cell, rows * cell

    def _resized(self, image: Image.Image, size: Size) -> Array:
        return np.asarray(pad_to_aspect(image, MAX_ASPECT).resize(size, self._resampling))

    def _item(self, modality: str, views: Sequence[View], seconds_per_view: float = 0) -> Item:
        """A token's position is its view's time, its row and its column."""
        if self._config.ticks_per_second * seconds_per_view * len(views) > MAX_TICK:
            raise InputError(f"its frames are {seconds_per_view:.3g} seconds apart, too many")
        # The product is floored, so it must be in float32, as in transformers.
        interval = np.float32(self._config.ticks_per_second) * np.float32(seconds_per_view)
        positions = np.indices((len(views), *views[0].grid(self._cell)), np.int32).reshape(3, -1).T
        positions[:, 0] = positions[:, 0].astype(np.float32) * interval
        text = self.placeholders[modality].slot * len(positions)
        return Item(text, tuple(views), positions=positions, frames=sum(v.frames for v in views))
