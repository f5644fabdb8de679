"""What the towers of Qwen2-VL and its heirs share: any resolution, and patches of two frames."""

from dataclasses import dataclass
from typing import Any

from foveal.backends.ops import Ops, Tensor
from foveal.hub.settings import Settings
from foveal.layers.attention import Patches, TowerAttention
from foveal.layers.mlp import MLP
from foveal.layers.norm import LayerNorm, RMSNorm
from foveal.layers.rotary import read_tower_theta
from foveal.layers.tower import GridAngles, TowerBlock, TowerConfig
from foveal.media.views import Patching, View, squares
from foveal.weights.source import Weights


@dataclass(frozen=True)
class DynamicConfig:
    tower: TowerConfig
    theta: float
    frames: int  # The number of frames in one patch.
    merge: int  # The side of the squares of patches that become one token.

    @classmethod
    def read(cls, vision: Settings, defaults: dict[str, Any]) -> "DynamicConfig":
        for key in ("in_chans", "in_channels"):
            vision.require(key, 3)
        vision = vision.with_defaults(defaults)
        usual = {
            "num_hidden_layers": vision.count("depth"),
            "num_attention_heads": vision.count("num_heads", 16),
            "layer_norm_eps": vision.positive("rms_norm_eps", 1e-6),
        }
        tower, theta = TowerConfig.read(vision.with_defaults(usual)), read_tower_theta(vision)
        frames = vision.count("temporal_patch_size", 2)
        return cls(tower, theta, frames, vision.count("spatial_merge_size", 2))


class DynamicTower:
    """A subclass gives the blocks their MLP, and adds the merger that makes each square a token."""

    Norm: type[LayerNorm | RMSNorm] = LayerNorm
    has_bias = True  # In its blocks.

    def __init__(self, config: DynamicConfig, weights: Weights, bias: bool) -> None:
        self.config, c = config, config.tower
        self.angles = GridAngles(weights.ops, config.theta, c.head_dim)
        kernel = (3, config.frames, c.patch_size, c.patch_size)
        self.patch_embedding = weights.linear("patch_embed.proj", c.width, kernel, bias)
        self.blocks = [self.block(c, weights / "blocks" / i) for i in range(c.layers)]

    def block(self, c: TowerConfig, weights: Weights) -> TowerBlock:
        return TowerBlock(
            self.Norm(weights / "norm1", c.width, c.epsilon),
            self.attention(c, weights / "attn"),
            self.Norm(weights / "norm2", c.width, c.epsilon),
            self.mlp(c, weights / "mlp"),
        )

    def attention(self, c: TowerConfig, weights: Weights) -> TowerAttention:
        return TowerAttention(weights, c.width, c.heads, "proj", ["qkv"], self.has_bias)

    def mlp(self, c: TowerConfig, weights: Weights) -> MLP:
        return MLP(weights, c.width, c.inner, c.activation)

    def grid(self, view: View) -> tuple[int, int]:
        return view.grid(self.config.tower.patch_size)

    def embed(self, ops: Ops, view: View, residual: Tensor | None = None) -> Tensor:
        patches = ops.patches(view, Patching(self.config.tower.patch_size, self.config.frames))
        return ops.linear(patches, self.patch_embedding, residual=residual)

    def patches(self, ops: Ops, view: View) -> Patches:
        return self.angles(ops, self.grid(view))

    def squares(self, ops: Ops, view: View) -> Tensor:
        return ops.tensor(squares(*self.grid(view), self.config.merge))
