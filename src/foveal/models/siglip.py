"""The SigLIP vision tower."""

from dataclasses import dataclass

import numpy as np

from foveal.backends.ops import Activation, Ops, Tensor
from foveal.layers.attention import TowerAttention
from foveal.layers.mlp import MLP
from foveal.layers.norm import LayerNorm
from foveal.media.views import View
from foveal.weights.source import Weights


@dataclass(frozen=True)
class Config:
    width: int
    inner: int
    layers: int
    heads: int
    image_size: int
    patch_size: int
    activation: Activation
    epsilon: float

    @property
    def side(self) -> int:
        """Patches along one side of a view."""
        return self.image_size // self.patch_size


class Block:
    def __init__(self, c: Config, weights: Weights) -> None:
        self.attention_norm = LayerNorm(weights / "layer_norm1", c.width, c.epsilon)
        self.attention = TowerAttention(weights / "self_attn", c.width, c.heads)
        self.mlp_norm = LayerNorm(weights / "layer_norm2", c.width, c.epsilon)
        self.mlp = MLP(weights / "mlp", c.width, c.inner, c.activation)

    def __call__(self, ops: Ops, x: Tensor, patches: int) -> Tensor:
        x = self.attention(ops, self.attention_norm(ops, x), [patches], residual=x)
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)


class Siglip:
    def __init__(self, c: Config, weights: Weights) -> None:
        self.patch_size = c.patch_size
        embeddings = weights / "embeddings"
        kernel = (3, c.patch_size, c.patch_size)
        self.patch_embedding = embeddings.linear("patch_embedding", c.width, kernel, bias=True)
        self.position_embedding = embeddings.linear("position_embedding", c.side**2, c.width)
        self.blocks = [Block(c, weights / "encoder.layers" / i) for i in range(c.layers)]
        self.norm = LayerNorm(weights / "post_layernorm", c.width, c.epsilon)

    def __call__(self, ops: Ops, view: View) -> Tensor:
        patches = view.patches(self.patch_size)
        positions = ops.tensor(np.arange(len(patches), dtype=np.int32))
        x = ops.embed(self.position_embedding, positions)
        x = ops.linear(ops.tensor(patches), self.patch_embedding, residual=x)
        for block in self.blocks:
            x = block(ops, x, len(patches))
        return self.norm(ops, x)
