"""Keeps an image's shape, with a token for each patch and a break after each row of them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from foveal.errors import InputError, ModelError
from foveal.hub.settings import Settings
from foveal.media.resizing import (
    Size,
    cubic_without_antialiasing,
    pad_to_aspect,
    padded_size,
    resize,
)
from foveal.media.views import View
from foveal.models.files import CLIP_NORMALIZATION, ModelFiles
from foveal.models.processor import Item, Placeholder, Processor, read_extras, require_count
from foveal.utils import checks
from foveal.utils.arrays import Array, Floats

ROW_TOKENS = {"image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}


class PixtralProcessor(Processor):
    """Resizes as mistral-common does if the tokenizer is Tekken, and else as transformers does."""

    def __init__(self, files: ModelFiles, vision: Settings, merge: int = 1) -> None:
        """`merge` is the side of the squares of patches that become one token."""
        self._merge = merge
        slot = files.processor.get("image_token", "[IMG]")
        self._slot = files.token("image_token_index", "image_token_id", default=slot)
        self._break, self._end = (
            files.token(f"{name}_id", default=files.processor.get(name, usual))
            for name, usual in ROW_TOKENS.items()
        )
        self.placeholders = {"image": Placeholder(self._slot)}
        self._patch, self._max_edge = vision.count("patch_size"), vision.count("image_size")

        tekken = files.tokenizer.image_settings
        self._as_mistral = bool(tekken.values)
        if self._as_mistral:
            tekken.require("image_patch_size", self._patch)
            tekken.require("spatial_merge_size", merge)
            self._edge = tekken.size("max_image_size")
            self._normalization = CLIP_NORMALIZATION
        else:
            settings = files.preprocessor
            settings.require(
                "patch_size", self._patch, {"height": self._patch, "width": self._patch}
            )
            settings.require("do_resize", True)
            settings.require("do_center_crop", False)
            settings.section("size").require_only(["longest_edge"])
            self._edge = settings.section("size").size("longest_edge", 1024)
            self._normalization = files.normalization(CLIP_NORMALIZATION)
            self._resampling = files.resampling(Image.Resampling.BICUBIC)
        if self._edge > self._max_edge:
            raise ModelError(
                f"images are resized to {self._edge} pixels, but the tower takes {self._max_edge}"
            )

    def options(self, overrides: Mapping[str, Any]) -> int:
        """Pixtral's one option is the longest edge, in pixels."""
        given = checks.mapping("mm_processor_kwargs", overrides, ["size"])
        size = checks.mapping("size", given.get("size"), ["longest_edge"])
        edge = size.get("longest_edge", self._edge)
        return checks.integer("size.longest_edge", edge, 2, self._max_edge)

    def process(self, image: Image.Image, options: int) -> Item:
        size = self._fit(image.size, options)
        pixels: Array
        if self._as_mistral:
            pixels = cubic_without_antialiasing(image, size)
        else:
            pixels = np.asarray(resize(pad_to_aspect(image, options), size, self._resampling))
        return self._item(View(pixels, self._normalization))

    def coarser(self, options: int, level: int) -> int:
        return min(level * self._patch * self._merge, options)

    def from_embeddings(self, embeddings: Floats, extras: Mapping[str, Any], options: int) -> Item:
        meaning = f"the rows and the columns of {'patches' if self._merge == 1 else 'tokens'}"
        if not (grid := read_extras(extras, "image_grid", meaning, 2)):
            raise InputError(f"its embeddings need a dict, whose image_grid gives {meaning}")
        require_count(embeddings, math.prod(grid), f"an image_grid of {grid}")
        return Item(self._layout(*grid), embeddings=embeddings)

    def dummy(self, options: int, size: Size | None) -> Item:
        fitted = self._fit(size or (options, options), options)
        return self._item(View.blank(fitted, self._normalization))

    def _item(self, view: View) -> Item:
        return Item(self._layout(*view.grid(self._patch * self._merge)), (view,))

    def _fit(self, size: Size, edge: int) -> Size:
        """Shrinks a size to fit `edge`, and rounds it up to whole patches."""
        if not self._as_mistral:  # transformers would floor a thin strip to nothing.
            size = padded_size(size, edge)
        whole = round if self._as_mistral else math.floor
        shrink = max(1, max(size) / edge)
        columns, rows = (self._patches(max(1, whole(side / shrink))) for side in size)
        return columns * self._patch, rows * self._patch

    def _patches(self, pixels: int) -> int:
        return math.ceil(pixels / (self._patch * self._merge)) * self._merge

    def _layout(self, rows: int, columns: int) -> str:
        return self._break.join([self._slot * columns] * rows) + self._end
