"""LFM2-VL: SigLIP 2 at the image's own shape. A large image becomes tiles and a thumbnail."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.backends.ops import Ops, Tensor
from foveal.errors import InputError
from foveal.hub.settings import Settings
from foveal.layers.mlp import MLP, read_activation
from foveal.layers.norm import LayerNorm
from foveal.media.resizing import MAX_TILES, Size, fit_area, nearest_grid, resize, tiles_of
from foveal.media.views import View, squares
from foveal.models.base import Family, Model
from foveal.models.decoders.lfm import Lfm2
from foveal.models.decoders.transformer import Transformer, read_text
from foveal.models.files import CENTRED_NORMALIZATION, ModelFiles
from foveal.models.processor import Item, Placeholder, Processor
from foveal.models.towers.clip import SIGLIP_DEFAULTS, Siglip2
from foveal.utils import checks
from foveal.weights.source import Weights

MAX_TOKENS = 4096  # Of one view.


class Options(NamedTuple):
    """These have transformers' names and defaults."""

    do_image_splitting: bool = True
    use_thumbnail: bool = True
    min_tiles: int = 2
    max_tiles: int = 10
    min_image_tokens: int = 64  # These two are for a whole image, or its thumbnail.
    max_image_tokens: int = 256


class Lfm2VlProcessor(Processor):
    def __init__(self, files: ModelFiles) -> None:
        vision, settings = files.config.section("vision_config"), files.preprocessor
        patch = vision.count("patch_size", SIGLIP_DEFAULTS["patch_size"])
        factor = files.config.count("downsample_factor", 2)
        settings.require("encoder_patch_size", patch)
        settings.require("downsample_factor", factor)
        files.processor.require("use_image_special_tokens", True)
        self._slot = files.token("image_token_id", "image_token_index", default="<image>")
        self.placeholders = {"image": Placeholder(self._slot)}
        self._patch, self._cell = patch, patch * factor
        self._tile = settings.count("tile_size", 512)
        settings.require("tile_size", self._tile - self._tile % self._cell)
        self._tile_tokens = (self._tile // self._cell) ** 2
        self._tolerance = settings.positive("max_pixels_tolerance", 2)
        self._defaults = {k: settings.get(k, v) for k, v in Options._field_defaults.items()}
        self._normalization = files.normalization(CENTRED_NORMALIZATION)
        self._resampling = files.resampling(Image.Resampling.BILINEAR)

    def options(self, overrides: Mapping[str, Any]) -> Options:
        given = self._defaults | checks.mapping("mm_processor_kwargs", overrides, Options._fields)
        for key in ("do_image_splitting", "use_thumbnail"):
            checks.boolean(key, given[key])
        for name, limit in (("tiles", MAX_TILES), ("image_tokens", MAX_TOKENS)):
            least, most = (
                checks.integer(key, given[key], 1, limit) for key in (f"min_{name}", f"max_{name}")
            )
            if least > most:
                raise InputError(f"min_{name} is {least}, which is more than max_{name}, {most}")
        return Options(**given)

    def process(self, image: Image.Image, options: Options) -> Item:
        grid, size = self._plan(image.size, options)
        pixels = tiles_of(image, grid, self._tile, self._resampling) if grid else []
        pixels += [np.asarray(resize(image, size, self._resampling))] if size else []
        return self._item(grid, [View(each, self._normalization) for each in pixels])

    def dummy(self, options: Options, size: Size | None) -> Item:
        if size:
            grid, whole = self._plan(size, options)
        else:
            grid = (1, options.max_tiles) if _splits(options) else None
            whole = self._longest(options) * self._cell, self._cell
        sizes = [(self._tile, self._tile)] * math.prod(grid or [0]) + ([whole] if whole else [])
        return self._item(grid, [View.blank(each, self._normalization) for each in sizes])

    def coarser(self, options: Options, level: int) -> Options:
        """A level is a number of tokens. The thumbnail gets its share first."""
        most = min(level, options.max_image_tokens)
        tiles = min((level - most) // self._tile_tokens, options.max_tiles)
        return options._replace(
            do_image_splitting=options.do_image_splitting and tiles >= options.min_tiles,
            max_tiles=max(tiles, options.min_tiles),
            min_image_tokens=min(most, options.min_image_tokens),
            max_image_tokens=most,
        )

    def _plan(self, size: Size, options: Options) -> tuple[tuple[int, int] | None, Size | None]:
        """The rows and columns of tiles, if there are any, and the size of the whole view."""
        cell, area, tile = self._cell, self._cell**2, self._tile
        least, most = options.min_image_tokens * area, options.max_image_tokens * area
        width, height = fit_area(size, cell, least, most, thinnest=1)
        longest = self._longest(options) * cell  # A thin strip is squeezed to this.
        whole = min(width, longest), min(height, longest)
        rounded = math.prod(max(round(side / cell) * cell, self._patch) for side in size)
        if not (_splits(options) and rounded > most * self._tolerance):
            return None, whole
        grid = nearest_grid(size, tile, options.min_tiles, options.max_tiles)
        if grid == (1, 1):
            return None, (tile, tile)
        return grid, whole if options.use_thumbnail else None

    def _longest(self, options: Options) -> int:
        return max(options.max_image_tokens, self._tile_tokens * _splits(options))

    def _item(self, grid: tuple[int, int] | None, views: Sequence[View]) -> Item:
        labels, size = [""], None
        if grid:
            places = product(*(range(1, count + 1) for count in grid))
            labels = [*(f"<|img_row_{y}_col_{x}|>" for y, x in places), "<|img_thumbnail|>"]
            size = grid[1] * self._tile, grid[0] * self._tile
        runs = (self._slot * math.prod(view.grid(self._cell)) for view in views)
        text = "".join(label + run for label, run in zip(labels, runs, strict=False))
        return Item(f"<|image_start|>{text}<|image_end|>", tuple(views), size=size)


def _splits(options: Options) -> bool:
    return options.do_image_splitting and options.max_tiles > 1


class VisionEncoder:
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        config.require("vision_feature_layer", -1)
        scope = weights.first_of("vision_tower.vision_model", "vision_tower")
        self.tower = Siglip2(config.section("vision_config"), scope)
        self.factor = config.count("downsample_factor", 2)
        scope, width = weights / "multi_modal_projector", self.tower.width * self.factor**2
        has_norm = config.get("projector_use_layernorm", True)
        self.norm = LayerNorm(scope / "layer_norm", width, 1e-5) if has_norm else None
        self.projector = projector(config, scope, width, text_width, 2560)

    def __call__(self, ops: Ops, view: View) -> Tensor:
        groups = squares(*view.grid(self.tower.patch_size), self.factor)
        x = ops.gather_rows(self.tower(ops, view), ops.tensor(groups))
        return self.projector(ops, self.norm(ops, x) if self.norm else x)


def projector(config: Settings, weights: Weights, width: int, outputs: int, usual: int) -> MLP:
    inner = config.width("projector_hidden_size", usual)
    activation = read_activation(config, "projector_hidden_act", "gelu")
    bias = config.get("projector_bias", True)
    return MLP(weights, width, inner, activation, outputs, ("linear_1", "linear_2"), bias)


def build(config: Settings, weights: Weights) -> Model:
    parts = weights / "model"
    decoder = Transformer(read_text(config, is_tied=True), parts / "language_model", weights, Lfm2)
    return Model(decoder, VisionEncoder(config, parts, decoder.width))


FAMILY = Family(build, Lfm2VlProcessor, ("<|im_end|>",), splits_reasoning=True)
