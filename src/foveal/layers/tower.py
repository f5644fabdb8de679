"""The shape and the block that all vision towers have."""

from dataclasses import dataclass

from foveal.backends.ops import Activation, Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import Patches, TowerAttention
from foveal.layers.mlp import MLP, read_activation
from foveal.layers.norm import LayerNorm, RMSNorm
from foveal.utils.arrays import Indices


@dataclass(frozen=True)
class TowerConfig:
    width: int
    inner: int
    layers: int
    heads: int
    patch_size: int
    activation: Activation
    epsilon: float

    @classmethod
    def read(cls, vision: Settings) -> "TowerConfig":
        """`vision` has its family's defaults filled in."""
        vision.require("num_channels", 3)
        tower = cls(
            width=vision.width("hidden_size"),
            inner=vision.width("intermediate_size"),
            layers=vision.count("num_hidden_layers"),
            heads=vision.count("num_attention_heads"),
            patch_size=vision.count("patch_size"),
            activation=read_activation(vision, "hidden_act"),
            epsilon=vision.positive("layer_norm_eps"),
        )
        if tower.width % (2 * tower.heads):
            raise ModelError(
                f"{vision.origin}: {tower.heads} heads in a width of {tower.width} cannot work"
            )
        vision.require("head_dim", tower.head_dim)
        return tower

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class TowerBlock:
    attention_norm: LayerNorm | RMSNorm
    attention: TowerAttention
    mlp_norm: LayerNorm | RMSNorm
    mlp: MLP

    def __call__(self, ops: Ops, x: Tensor, patches: Patches) -> Tensor:
        x = self.attention(ops, self.attention_norm(ops, x), patches, residual=x)
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)


def average_pool(ops: Ops, x: Tensor, groups: Indices) -> Tensor:
    """Output row i is the mean of the rows that `groups[i]` lists."""
    total, share = None, 1 / groups.shape[1]
    for members in groups.T:
        rows = ops.gather_rows(x, ops.tensor(members[:, None]))
        total = ops.elementwise(rows, scale=share, residual=total)
    assert total is not None
    return total
