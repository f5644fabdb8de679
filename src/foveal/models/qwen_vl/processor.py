"""Resizes an image to between min_pixels and max_pixels, and gives its tokens M-RoPE positions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.errors import InputError
from foveal.media.resizing import Size, fit_area, pad_to_aspect, padded_size, resize
from foveal.media.views import View
from foveal.models.files import CLIP_NORMALIZATION, ModelFiles
from foveal.models.processor import Item, Processor, read_extras, require_count
from foveal.models.towers.dynamic import DynamicConfig
from foveal.utils import checks
from foveal.utils.arrays import Array, Floats, Indices

MAX_ASPECT = 200
MAX_PIXELS = 1 << 26
SPELLINGS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # These are all areas.


class Options(NamedTuple):
    min_pixels: int | None  # None is the checkpoint's limit, or the authors' for a video file.
    max_pixels: int | None
    video: Any


class DynamicProcessor(Processor):
    """A subclass names the placeholders, and may take videos, with options of its own."""

    usual_pixels = 56 * 56, 28 * 28 * 1280
    option_keys: tuple[str, ...] = ()

    def __init__(self, files: ModelFiles, config: DynamicConfig, counted_frames: int = 1) -> None:
        self._config, self._counted_frames = config, counted_frames
        self._cell = config.tower.patch_size * config.merge  # The side of one token's pixels.
        settings, size = files.preprocessor, files.preprocessor.section("size")
        settings.require("patch_size", config.tower.patch_size)
        settings.require("merge_size", config.merge)
        settings.require("temporal_patch_size", config.frames)
        settings.require("do_resize", True)
        self._min_pixels, self._max_pixels = (
            settings.size(name, size.size(other, size.size(name, usual)), MAX_PIXELS)
            for (name, other), usual in zip(SPELLINGS.items(), self.usual_pixels, strict=True)
        )
        self._normalization = files.normalization(CLIP_NORMALIZATION)
        self._resampling = files.resampling(Image.Resampling.BICUBIC)

    def options(self, overrides: Mapping[str, Any]) -> Options:
        keys = [*SPELLINGS, "size", *self.option_keys]
        given = checks.mapping("mm_processor_kwargs", overrides, keys)
        size = checks.mapping("size", given.get("size"), SPELLINGS.values())
        limits = {name: given.get(name, size.get(other)) for name, other in SPELLINGS.items()}
        least, most = (
            n if n is None else checks.integer(k, n, 1, MAX_PIXELS) for k, n in limits.items()
        )
        if least and most and least > most:
            raise InputError(f"min_pixels is {least}, which is more than max_pixels, {most}")
        return Options(least, most, self.video_options(given))

    def video_options(self, given: Mapping[str, Any]) -> Any:
        return None

    def process(self, image: Image.Image, options: Options) -> Item:
        size = self._fit(image.size, *self._limits(options), self._counted_frames)
        return self._image(View(self._resized(image, size), self._normalization))

    def coarser(self, options: Options, level: int) -> Options:
        pixels = level * self._cell**2 * self._counted_frames
        least, most = (min(pixels, limit) for limit in self._limits(options))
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
        return replace(self._image(blank), views=(), embeddings=embeddings)

    def dummy(self, options: Options, size: Size | None) -> Item:
        (least, most), frames = self._limits(options), self._counted_frames
        strip = max(most // frames // self._cell**2, 1) * self._cell, self._cell
        fitted = self._fit(size, least, most, frames) if size else strip
        return self._image(View.blank(fitted, self._normalization))

    def _limits(self, options: Options) -> tuple[int, int]:
        return options.min_pixels or self._min_pixels, options.max_pixels or self._max_pixels

    def _fit(self, size: Size, least: int, most: float, frames: int = 1) -> Size:
        return fit_area(padded_size(size, MAX_ASPECT), self._cell, least, most, frames)

    def _enlarged(self, size: Size, whole: Callable[[float], int] = int) -> Size:
        """Later processors first scale a size up, if it is less than one token across."""
        size = padded_size(size, MAX_ASPECT)
        scale = max(self._cell / min(size), 1)
        return whole(size[0] * scale), whole(size[1] * scale)

    def _resized(self, image: Image.Image, size: Size) -> Array:
        return np.asarray(resize(pad_to_aspect(image, MAX_ASPECT), size, self._resampling))

    def _image(self, view: View) -> Item:
        positions = grid_positions(1, *view.grid(self._cell))
        return Item(self.placeholders["image"].slot * len(positions), (view,), positions=positions)


def grid_positions(views: int, rows: int, columns: int) -> Indices:
    """A token's position is its view's number, its row and its column."""
    return np.indices((views, rows, columns), np.int32).reshape(3, -1).T
