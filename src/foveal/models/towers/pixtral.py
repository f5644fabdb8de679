"""A tower for images of any size: rotary positions on a grid, and Llama's kind of block."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from foveal.backends.ops import Ops, Tensor
from foveal.hub.settings import Settings
from foveal.layers.attention import Patches, TowerAttention
from foveal.layers.mlp import GatedMLP
from foveal.layers.norm import RMSNorm
from foveal.layers.rotary import base_frequencies, grid_frequencies, read_tower_theta
from foveal.layers.tower import TowerBlock, TowerConfig
from foveal.media.views import Patching, View, coordinates
from foveal.weights.source import Weights

PIXTRAL_DEFAULTS: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 1024,
    "patch_size": 16,
    "hidden_act": "silu",  # transformers defaults to GELU, with which no Pixtral was trained.
    "layer_norm_eps": 1e-5,
}


class Pixtral:
    has_class_token = False

    def __init__(self, vision: Settings, weights: Weights, depth: int) -> None:
        vision.require("spatial_merge_size", 1)
        c = TowerConfig.read(vision)
        self.width, self.patch_size = c.width, c.patch_size
        frequencies = base_frequencies(read_tower_theta(vision), c.head_dim)
        table = grid_frequencies(rows=frequencies[0::2], columns=frequencies[1::2])
        self.frequencies = weights.ops.tensor(table)
        self.patch_conv = weights.linear("patch_conv", c.width, (3, c.patch_size, c.patch_size))
        self.first_norm = RMSNorm(weights / "ln_pre", c.width, c.epsilon)
        layers = weights / "transformer.layers"
        self.blocks = [_block(c, layers / i) for i in range(depth)]
        for i in range(depth, c.layers):
            layers.skip(f"{i}.*")

    def __call__(self, ops: Ops, view: View) -> Tensor:
        return deque(self.states(ops, view), maxlen=1).pop()

    def states(self, ops: Ops, view: View) -> Iterator[Tensor]:
        """Yields the first block's input, then each block's output."""
        places = coordinates(*view.grid(self.patch_size))
        patches = Patches([len(places)], ops.rotary_angles(ops.tensor(places), self.frequencies))
        x = ops.linear(ops.patches(view, Patching(self.patch_size)), self.patch_conv)
        x = self.first_norm(ops, x)
        yield x
        for block in self.blocks:
            x = block(ops, x, patches)
            yield x


def _block(c: TowerConfig, weights: Weights) -> TowerBlock:
    return TowerBlock(
        RMSNorm(weights / "attention_norm", c.width, c.epsilon),
        TowerAttention(weights / "attention", c.width, c.heads, out="o_proj", bias=False),
        RMSNorm(weights / "ffn_norm", c.width, c.epsilon),
        GatedMLP(weights / "feed_forward", c.width, c.inner, c.activation, bias=False),
    )
