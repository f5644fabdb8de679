"""Cuts an image into square tiles plus one overview, and lays out their tokens."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.errors import InputError, ModelError
from foveal.media.resizing import Size, cut_tiles, resize
from foveal.media.videos import FrameSampling
from foveal.media.views import View
from foveal.models.files import CENTRED_NORMALIZATION, ModelFiles
from foveal.models.idefics3.model import read_vision
from foveal.models.processor import Item, Placeholder, Processor, read_extras, require_count
from foveal.models.towers.clip import patches_per_side
from foveal.utils import checks
from foveal.utils.arrays import Floats

FENCE = "<fake_token_around_image>"
OVERVIEW = "<global-img>"
MAX_EDGE = 4096


class Options(NamedTuple):
    size: int | Size | None  # The longest edge, an exact size, or the image's own.
    split: bool
    sampling: FrameSampling | None = None  # For a model that takes videos.


class Idefics3Processor(Processor):
    def __init__(self, files: ModelFiles) -> None:
        self._slot = files.token("image_token_id", default="<image>")
        self.placeholders = {"image": Placeholder(self._slot)}
        settings = files.preprocessor
        vision, factor = read_vision(files.config)
        self._tile = settings.section("max_image_size").size("longest_edge", 364)
        if self._tile != vision.count("image_size"):
            raise ModelError(
                f"{settings.origin} cuts tiles of {self._tile} pixels, "
                f"but the tower takes {vision.size('image_size')}"
            )
        self._tokens_per_view = (patches_per_side(vision) // factor) ** 2
        self._filter = files.resampling(Image.Resampling.LANCZOS)
        self._normalization = files.normalization(CENTRED_NORMALIZATION)
        self._defaults = {
            "size": settings.get("size", {"longest_edge": 4 * 364}),
            "do_image_splitting": settings.get("do_image_splitting", True),
            "do_resize": settings.get("do_resize", True),
        }

    def options(self, overrides: Mapping[str, Any]) -> Options:
        chosen = self._defaults | checks.mapping("mm_processor_kwargs", overrides, self._defaults)
        edges = checks.mapping("size", chosen["size"], ("longest_edge", "width", "height"))
        edges = {k: checks.integer(f"size.{k}", n, 1, MAX_EDGE) for k, n in edges.items()}
        if edges.keys() not in ({"longest_edge"}, {"width", "height"}):
            raise InputError("size must have either longest_edge, or width and height")
        size = edges.get("longest_edge") or (edges["width"], edges["height"])
        return Options(
            size if checks.boolean("do_resize", chosen["do_resize"]) else None,
            checks.boolean("do_image_splitting", chosen["do_image_splitting"]),
        )

    def process(self, image: Image.Image, options: Options) -> Item:
        tile = self._tile
        # Resizing once would be sharper and quicker, but the model was trained on these pixels.
        image = resize(image, first_size(image.size, options), self._filter)
        rows, columns = self._grid(image.size, options)
        tiles = []
        if rows * columns > 1:
            image = resize(image, (columns * tile, rows * tile), self._filter)
            tiles = cut_tiles(np.asarray(image), rows, columns)
        overview = np.asarray(resize(image, (tile, tile), self._filter))
        views = tuple(View(pixels, self._normalization) for pixels in [*tiles, overview])
        return Item(self._layout(rows, columns), views, size=(columns * tile, rows * tile))

    def coarser(self, options: Options, level: int) -> Options:
        return options._replace(size=min(level * self._tile, MAX_EDGE))

    def from_embeddings(
        self, embeddings: Floats, extras: Mapping[str, Any], options: Options
    ) -> Item:
        meaning = "the rows and the columns of tiles"
        rows, columns = read_extras(extras, "image_grid", meaning, 2) or (1, 1)
        expected = _view_count(rows, columns) * self._tokens_per_view
        require_count(
            embeddings, expected, f"a grid of {rows}x{columns}", f"Give {meaning} as image_grid"
        )
        return Item(self._layout(rows, columns), embeddings=embeddings)

    def dummy(self, options: Options, size: Size | None) -> Item:
        rows, columns = self._grid(first_size(size or (MAX_EDGE, MAX_EDGE), options), options)
        blank = View.blank((self._tile, self._tile), self._normalization)
        return Item(self._layout(rows, columns), (blank,) * _view_count(rows, columns))

    def _grid(self, size: Size, options: Options) -> tuple[int, int]:
        """Counts rows and columns of tiles. The long side is rounded up, and the other follows."""
        if not options.split:
            return 1, 1
        long = math.ceil(max(size) / self._tile) * self._tile
        width, height = _scaled(size, long)
        return max(1, math.ceil(height / self._tile)), max(1, math.ceil(width / self._tile))

    def _layout(self, rows: int, columns: int) -> str:
        slots = self._slot * self._tokens_per_view
        overview = f"{FENCE}{OVERVIEW}{slots}{FENCE}"
        if rows * columns == 1:
            return overview
        lines = (
            "".join(f"{FENCE}<row_{row + 1}_col_{column + 1}>{slots}" for column in range(columns))
            for row in range(rows)
        )
        return "\n".join(lines) + "\n\n" + overview


def _view_count(rows: int, columns: int) -> int:
    return 1 if rows * columns == 1 else rows * columns + 1


def first_size(size: Size, options: Options) -> Size:
    if not isinstance(options.size, int):
        return options.size or size
    width, height = _scaled(size, options.size)
    if size[0] >= size[1]:
        return width, max(1, height + height % 2)
    return max(1, width + width % 2), height


def _scaled(size: Size, long: int) -> Size:
    """Scales the long side to `long`, and truncates the other exactly as transformers does."""
    aspect = size[0] / size[1]
    return (long, int(long / aspect)) if size[0] >= size[1] else (int(long * aspect), long)
