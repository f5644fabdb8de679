"""Cuts a page into the grid of tiles that is nearest its shape, and adds an overview."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.errors import InputError
from foveal.media.resizing import MAX_TILES, Size, nearest_grid, resize, tiles_of
from foveal.media.views import View
from foveal.models.files import CLIP_NORMALIZATION, ModelFiles
from foveal.models.granite_docling.model import Tile, read_vision
from foveal.models.idefics3.processor import FENCE, OVERVIEW
from foveal.models.processor import Item, Placeholder, Processor
from foveal.models.towers.clip import patches_per_side
from foveal.utils import checks
from foveal.utils.arrays import Array

LONGEST_SIDE = 16  # In tiles. The vocabulary names no further row or column.


class Options(NamedTuple):
    """These have transformers' names and defaults."""

    crop_to_patches: bool = True
    fine_route: bool = False
    min_patches: int = 1
    max_patches: int = 32
    dense_max_patches: int = 0  # For a wide page that would otherwise shrink a lot.


class GraniteDoclingProcessor(Processor):
    def __init__(self, files: ModelFiles) -> None:
        (vision, factors), settings = read_vision(files.config), files.preprocessor
        self._slot = files.token("image_token_id", default="<image>")
        self.placeholders = {"image": Placeholder(self._slot)}
        self._tile = vision.count("image_size")
        settings.require("size", dict.fromkeys(("height", "width"), self._tile))
        self._tokens = [(patches_per_side(vision) // factor) ** 2 for factor in factors]
        self._defaults = {k: settings.get(k, v) for k, v in Options._field_defaults.items()}
        self._dense = [
            settings.get(f"dense_{key}", 0.0) for key in ("min_aspect", "max_aspect", "max_scale")
        ]
        self._normalization = files.normalization(CLIP_NORMALIZATION)
        self._resampling = files.resampling(Image.Resampling.BICUBIC)

    def options(self, overrides: Mapping[str, Any]) -> Options:
        given = self._defaults | checks.mapping("mm_processor_kwargs", overrides, Options._fields)
        if checks.boolean("fine_route", given["fine_route"]) and len(self._tokens) == 1:
            raise InputError("this model has no fine route")
        least = checks.integer("min_patches", given["min_patches"], 1, MAX_TILES)
        checks.integer("max_patches", given["max_patches"], least, MAX_TILES)
        checks.integer("dense_max_patches", given["dense_max_patches"], 0, MAX_TILES)
        if not checks.boolean("crop_to_patches", given["crop_to_patches"]):
            given |= {"min_patches": 1, "max_patches": 1}
        return Options(**given)

    def process(self, image: Image.Image, options: Options) -> Item:
        grid, tile = self._grid(image.size, options), self._tile
        tiles = tiles_of(image, grid, tile, self._resampling) if grid != (1, 1) else []
        whole = np.asarray(resize(image, (tile, tile), self._resampling))
        return self._item(grid, [*tiles, whole], options)

    def dummy(self, options: Options, size: Size | None) -> Item:
        if size:
            grid = self._grid(size, options)
        else:
            most = max(options.max_patches, options.dense_max_patches * (options.max_patches > 1))
            grids = product(range(1, LONGEST_SIDE + 1), repeat=2)
            grid = max(((y, x) for y, x in grids if y * x <= most), key=math.prod)
        blank = View.blank((self._tile, self._tile), self._normalization).pixels
        return self._item(grid, [blank] * (math.prod(grid) + (grid != (1, 1))), options)

    def coarser(self, options: Options, level: int) -> Options:
        least, most, dense = (min(level, count) for count in options[2:])
        return options._replace(min_patches=least, max_patches=most, dense_max_patches=dense)

    def _grid(self, size: Size, options: Options) -> tuple[int, int]:
        def nearest(most: int) -> tuple[int, int]:
            least = min(options.min_patches, most)
            return nearest_grid(size, self._tile, least, most, LONGEST_SIDE)

        grid, (narrowest, widest, scale) = nearest(options.max_patches), self._dense
        is_dense = (
            (narrowest or scale)
            and narrowest < size[0] / size[1] <= (widest or math.inf)
            and grid[1] * self._tile / size[0] < (scale or math.inf)
        )
        has_more = options.dense_max_patches and options.max_patches > 1
        return nearest(options.dense_max_patches) if is_dense and has_more else grid

    def _item(self, grid: tuple[int, int], pixels: list[Array], options: Options) -> Item:
        slots, (rows, columns) = self._slot * self._tokens[options.fine_route], grid
        text = "".join(
            "".join(f"{FENCE}<row_{y + 1}_col_{x + 1}>{slots}" for x in range(columns)) + "\n"
            for y in range(rows)
        )
        text += f"\n{FENCE}{OVERVIEW}{slots}{FENCE}" * (grid != (1, 1))
        views = (Tile(each, self._normalization, is_fine=options.fine_route) for each in pixels)
        return Item(text, tuple(views), size=(columns * self._tile, rows * self._tile))
