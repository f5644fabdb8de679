"""MiniCPM-V's vision tower, resampler and decoder."""

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.norm import LayerNorm
from foveal.layers.rotary import base_frequencies
from foveal.media.views import View, coordinates
from foveal.models.base import Model
from foveal.models.decoders.transformer import Transformer
from foveal.models.minicpmv.versions import read_version
from foveal.models.towers.clip import SIGLIP_DEFAULTS, Siglip
from foveal.utils.arrays import Array, Floats, Indices
from foveal.weights.precision import Role
from foveal.weights.source import Weights

VISION_DEFAULTS = SIGLIP_DEFAULTS | {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 980,
    "patch_size": 14,
}
HEAD_DIM = 128
EPSILON = 1e-6


def read_vision(config: Settings) -> Settings:
    vision = config.section("vision_config").with_defaults(VISION_DEFAULTS)
    vision.require("model_type", "idefics2", "idefics2_vision", "siglip", "siglip_vision_model")
    return vision


class Resampler:
    """Learned queries cross-attend to a view's patches, so every view gives as many tokens."""

    def __init__(self, weights: Weights, queries: int, inputs: int, width: int) -> None:
        self.width = width
        self.queries = weights.ops.tensor(weights.array("query", queries, width))
        self.widen = weights.linear("kv_proj", width, inputs)
        self.q_norm, self.kv_norm, self.out_norm = (
            LayerNorm(weights / name, width, EPSILON) for name in ("ln_q", "ln_kv", "ln_post")
        )
        self.q, self.k, self.v = weights.unstacked(
            "attn.in_proj_weight", "attn.in_proj_bias", 3, width
        )
        self.out = weights.linear("attn.out_proj", width, width, bias=True, role=Role.OTHER)
        self.projection = weights.transposed("proj", width, width)

    def __call__(
        self, ops: Ops, x: Tensor, grid: tuple[int, int], times: tuple[int, ...]
    ) -> Tensor:
        x = ops.linear(x, self.widen)
        places = ops.tensor(self._places(*grid, times))
        q = ops.linear(self.q_norm(ops, self.queries), self.q)
        k = ops.linear(self.kv_norm(ops, x, residual=places), self.k)
        v = ops.linear(self.kv_norm(ops, x), self.v)
        mixed = ops.linear(ops.cross_attention(q, k, v, HEAD_DIM, HEAD_DIM**-0.5), self.out)
        return ops.linear(self.out_norm(ops, mixed), self.projection)

    def _places(self, rows: int, columns: int, times: tuple[int, ...]) -> Floats:
        """Returns the position embedding of each patch's key: column and row, plus frame time."""
        axis = _sinusoids(np.arange(max(rows, columns)), self.width // 2)
        places = axis[coordinates(rows, columns)[:, ::-1]].reshape(-1, self.width)
        if not times:
            return places
        return (places + _sinusoids(np.array(times), self.width)[:, None]).reshape(-1, self.width)


class VisionEncoder:
    def __init__(self, config: Settings, weights: Weights, text_width: int) -> None:
        vision = read_vision(config)
        if config.get("drop_vision_last_layer", True):
            layers = vision.count("num_hidden_layers") - 1
            weights.skip(f"vpm.encoder.layers.{layers}.*")
            vision = vision.overridden({"num_hidden_layers": layers})
        self.tower = Siglip(vision, weights / "vpm")
        self.one_row = read_version(config).early
        queries = config.count("query_num", 64)
        self.resampler = Resampler(weights / "resampler", queries, self.tower.width, text_width)

    def __call__(self, ops: Ops, view: View) -> Tensor:
        grid, side = view.grid(self.tower.patch_size), self.tower.side
        rows, columns = (1, grid[0] * grid[1]) if self.one_row else grid
        positions = side * buckets(rows, side)[:, None] + buckets(columns, side)
        return self.resampler(ops, self.tower(ops, view, positions.ravel()), grid, view.times)


def buckets(patches: int, side: int) -> Indices:
    """Spreads the patches along an axis over the `side` learned positions.

    This is floor(side * i / patches), but for the rounding of the authors' float32 code. The model
    was trained with that: of 25 patches, the sixth goes to position 13 of 70, and not 14.
    """
    return bucket_of(_torch_arange(0, float(np.float32(1) / np.float32(patches)), patches), side)


def bucket_of(fractions: Floats, side: int) -> Indices:
    boundaries = _torch_arange(1 / side, 1 / side, side - 1)
    return np.searchsorted(boundaries, fractions, side="right").astype(np.int32)


def _torch_arange(start: float, step: float, count: int) -> Floats:
    """Mimics torch.arange on x86, which rounds the start of each vector of 8 in runs of 16."""
    i = np.arange(count)
    lane = np.where(i < count // 16 * 16, i % 8, 0)
    rounded_start = (start + step * (i - lane)).astype(np.float32)
    return np.asarray(rounded_start + step * lane, np.float32)


def _sinusoids(positions: Array, width: int) -> Floats:
    angles = positions.astype(np.float32)[:, None] * base_frequencies(10_000, width)
    return np.hstack([np.sin(angles), np.cos(angles)])


def build(config: Settings, weights: Weights) -> Model:
    text = config.overridden({"model_type": read_version(config).text_model})
    decoder = Transformer(text, body=weights / "llm.model", head=weights / "llm")
    if decoder.width % HEAD_DIM:
        raise ModelError(f"{config.origin}: hidden_size must be a multiple of {HEAD_DIM}")
    return Model(decoder, VisionEncoder(config, weights, decoder.width))
