"""Cuts an image into the grid of tiles that is nearest its shape. A frame is one tile."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.errors import InputError
from foveal.media.resizing import MAX_TILES, Size, nearest_grid, resize, tiles_of
from foveal.media.videos import MAX_FRAMES, SAMPLING_KEYS, FrameSampling, Video
from foveal.media.views import Normalization, View
from foveal.models.files import CLIP_NORMALIZATION, ModelFiles
from foveal.models.internvl.model import is_original, read_vision
from foveal.models.processor import Item, Placeholder, Processor, require_count
from foveal.models.towers.clip import patches_per_side
from foveal.utils import checks
from foveal.utils.arrays import Floats

IMAGENET = Normalization(1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SLOT, VIDEO = "<IMG_CONTEXT>", "<video>"
FRAMES = 8  # As in the authors' example.
# From the authors' names for the options to transformers'.
SPELLINGS = {
    "dynamic_image_size": "crop_to_patches",
    "min_dynamic_patch": "min_patches",
    "max_dynamic_patch": "max_patches",
}


class Options(NamedTuple):
    least: int  # These two count tiles, without the thumbnail.
    most: int
    sampling: FrameSampling  # A rate of 0 stands for a fixed number of frames.


class InternVLProcessor(Processor):
    def __init__(self, files: ModelFiles) -> None:
        vision, factor = read_vision(config := files.config)
        self._tile = vision.count("image_size")
        self._tokens = (patches_per_side(vision) // factor) ** 2  # Of a tile.
        # Only transformers' copies have a token for videos, and only their templates write SLOT.
        is_copy = len(files.tokenizer.encode(VIDEO, False)) == 1
        texts = {"image": SLOT if is_copy else "<image>", "video": VIDEO}
        self.placeholders = {kind: Placeholder(text, SLOT) for kind, text in texts.items()}
        if is_original(config):
            config.require("use_thumbnail", True)
            self._defaults = {ours: config.values.get(key) for key, ours in SPELLINGS.items()}
            # The authors' code reads no file for these. Only an mmproj may give others.
            given = files.processor.section("image_processor")
            self._normalization = files.normalization(IMAGENET, given)
            self._resampling = Image.Resampling.BICUBIC
        else:
            settings = files.preprocessor
            settings.require("size", dict.fromkeys(("height", "width"), self._tile))
            # Its processor always crops, whatever the file says.
            self._defaults = {k: settings.values.get(k) for k in ("min_patches", "max_patches")}
            self._normalization = files.normalization(CLIP_NORMALIZATION)
            self._resampling = files.resampling(Image.Resampling.BICUBIC)

    def options(self, overrides: Mapping[str, Any]) -> Options:
        keys = [*SPELLINGS, *SPELLINGS.values(), *SAMPLING_KEYS]
        given = checks.mapping("mm_processor_kwargs", overrides, keys)
        chosen: dict[str, Any] = {"crop_to_patches": True, "min_patches": 1, "max_patches": 12}
        for source in (self._defaults, given):
            chosen |= {SPELLINGS.get(k, k): v for k, v in source.items() if v is not None}
        least, most = (
            checks.integer(key, chosen[key], 1, MAX_TILES) for key in ("min_patches", "max_patches")
        )
        if least > most:
            raise InputError(f"min_patches is {least}, which is more than max_patches, {most}")
        if not checks.boolean("crop_to_patches", chosen["crop_to_patches"]):
            least = most = 1
        return Options(least, most, FrameSampling.read(given, 0))

    def process(self, image: Image.Image, options: Options) -> Item:
        grid = nearest_grid(image.size, self._tile, options.least, options.most)
        tiles = tiles_of(image, grid, self._tile, self._resampling) if grid != (1, 1) else []
        views = [*(View(each, self._normalization) for each in tiles), self._whole(image)]
        size = grid[1] * self._tile, grid[0] * self._tile
        return Item(self._layout(len(views)), tuple(views), size=size)

    def dummy(self, options: Options, size: Size | None) -> Item:
        tiles = options.most
        if size:
            tiles = math.prod(nearest_grid(size, self._tile, options.least, options.most))
        return Item(self._layout(count := tiles + (tiles > 1)), self._blanks(count))

    def coarser(self, options: Options, level: int) -> Options:
        return options._replace(least=min(level, options.least), most=min(level, options.most))

    def from_embeddings(
        self, embeddings: Floats, extras: Mapping[str, Any], options: Options
    ) -> Item:
        checks.mapping("a dict of image embeddings", extras, ["image_embeds"])
        tiles = max(round(len(embeddings) / self._tokens), 1)
        require_count(embeddings, tiles * self._tokens, f"an image of {tiles} tile(s)")
        return Item(self._layout(tiles), embeddings=embeddings)

    def process_video(self, video: Video, options: Options) -> Item:
        """Each frame is from the middle of an equal part of the video."""
        sampling, count = options.sampling, video.count
        if sampling.applies_to(video):
            rate = sampling.fps and sampling.fps / (video.rate or sampling.fps)
            usual = min(max(int(count * rate), 1), MAX_FRAMES) if rate else FRAMES
            count = min(sampling.num_frames or usual, count)
        indices = [(2 * i + 1) * video.count // (2 * count) for i in range(count)]
        return self._video([*map(self._whole, video.frames(indices))])

    def dummy_video(self, options: Options, size: Size, frames: int) -> Item:
        return self._video(self._blanks(frames))

    def _whole(self, image: Image.Image) -> View:
        pixels = np.asarray(resize(image, (self._tile, self._tile), self._resampling))
        return View(pixels, self._normalization)

    def _blanks(self, count: int) -> tuple[View, ...]:
        return (View.blank((self._tile, self._tile), self._normalization),) * count

    def _video(self, views: Sequence[View]) -> Item:
        text = "\n".join(f"Frame{n}: {self._layout(1)}" for n in range(1, len(views) + 1))
        return Item(text, tuple(views), frames=len(views))

    def _layout(self, tiles: int) -> str:
        return f"<img>{SLOT * (tiles * self._tokens)}</img>"
