"""The tower, and its two connectors: a coarse one, and a fine one with four times the tokens."""

from dataclasses import dataclass

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.mlp import MLP
from foveal.layers.norm import LayerNorm
from foveal.media.views import View, coordinates, squares
from foveal.models.base import Model
from foveal.models.decoders.granite import GraniteDocling
from foveal.models.decoders.transformer import DRAFT_HEAD, Transformer, read_text
from foveal.models.towers.clip import SIGLIP_DEFAULTS, Siglip, patches_per_side
from foveal.utils.arrays import Floats
from foveal.weights.source import Weights

EPSILON = 1e-5
VISION_DEFAULTS = SIGLIP_DEFAULTS | {
    "image_size": 512,
    "scale_factor": 4,
    "deepstack_visual_indexes": [3, 7, 10],
}


@dataclass(frozen=True)
class Tile(View):
    is_fine: bool = False


def read_vision(config: Settings) -> tuple[Settings, list[int]]:
    """Returns the tower's settings, and for each route the side of a token's square of patches."""
    vision = config.section("vision_config").with_defaults(VISION_DEFAULTS)
    factor, has_fine = vision.count("scale_factor"), vision.get("use_fine_route", True)
    if patches_per_side(vision) % factor or (has_fine and factor % 2):
        raise ModelError(f"{vision.origin}: scale_factor does not fit the tower's patches")
    return vision, [factor, factor // 2][: 1 + has_fine]


class Route:
    def __init__(
        self, weights: Weights, tower: Siglip, factor: int, taps: int, outputs: int
    ) -> None:
        ops, width = weights.ops, tower.width * factor**2
        self.squares = ops.tensor(squares(tower.side, tower.side, factor))
        self.projection = weights.linear("projection", outputs, width)
        self.positions = ops.tensor(_sinusoids(tower.side // factor, outputs))
        scopes = [weights / "deepstack_mergers" / number for number in range(taps)]
        self.norms = [LayerNorm(scope / "layer_norm", width, EPSILON) for scope in scopes]
        names = "linear_1", "linear_2"
        self.mergers = [MLP(scope, width, outputs, "gelu", outputs, names) for scope in scopes]

    def projected(self, ops: Ops, x: Tensor) -> Tensor:
        merged = ops.gather_rows(x, self.squares)
        return ops.linear(merged, self.projection, residual=self.positions)

    def deep(self, ops: Ops, x: Tensor, tap: int) -> Tensor:
        return self.mergers[tap](ops, self.norms[tap](ops, ops.gather_rows(x, self.squares)))


def _sinusoids(side: int, width: int) -> Floats:
    """The column's sines and cosines, and then the row's."""
    rows, columns = coordinates(side, side).T[..., None] / 1e4 ** (np.arange(0, width, 4) / width)
    waves = [wave(angles) for angles in (columns, rows) for wave in (np.sin, np.cos)]
    return np.hstack(waves, dtype=np.float32)


class VisionEncoder:
    def __init__(self, config: Settings, weights: Weights, text: GraniteDocling) -> None:
        (vision, factors), scope, width = read_vision(config), weights / "connector", text.width
        self.tower, self.deep_scale = Siglip(vision, weights), text.stream_scale
        self.tapped = vision.sizes("deepstack_visual_indexes", [])
        blocks = range(len(self.tower.blocks))
        if self.tapped != sorted({*self.tapped} & {*blocks}) or len(self.tapped) >= text.layers:
            raise ModelError(
                f"{vision.origin}: deepstack_visual_indexes must list blocks, in order"
            )
        if width % 4:
            raise ModelError(f"{config.origin}: hidden_size must be a multiple of 4")
        self.routes = [
            Route(scope / name, self.tower, factor, len(self.tapped), width)
            for name, factor in zip(("coarse", "fine"), factors, strict=False)
        ]
        self.norm_in = LayerNorm(scope / "ln_in", self.tower.width, EPSILON)
        self.norm_mid = LayerNorm(scope / "ln_mid", width, EPSILON)
        self.norm_out = LayerNorm(scope / "ln_out", width, EPSILON)
        self.out = scope.linear("mlp_fc2", width, width)

    def __call__(self, ops: Ops, view: Tile) -> Tensor:
        route, deep = self.routes[view.is_fine], list[Tensor]()
        for block, x in enumerate(self.tower.states(ops, view), -1):
            if block in self.tapped:
                deep.append(ops.elementwise(route.deep(ops, x, len(deep)), scale=self.deep_scale))
        x = route.projected(ops, self.norm_in(ops, self.tower.norm(ops, x)))
        x = ops.linear(ops.elementwise(self.norm_mid(ops, x), "gelu"), self.out)
        return ops.join([self.norm_out(ops, x), *deep])


def build(config: Settings, weights: Weights) -> Model:
    weights.skip(DRAFT_HEAD)
    weights.skip("model.density_router.*")  # A prompt's length is fixed before its tower runs.
    text = read_text(config, is_tied=True)
    decoder = Transformer(text, weights / "model.text_model", weights, GraniteDocling)
    assert isinstance(decoder.config, GraniteDocling)
    encoder = VisionEncoder(config, weights / "model.vision_model", decoder.config)
    decoder.deepstack = len(encoder.tapped)
    return Model(decoder, encoder, deepstack=decoder.deepstack)
