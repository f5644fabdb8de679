"""Phi-3 and Phi-4: Llama with fused projections. Phi-4-mini turns only a part of each head."""

from foveal.layers.attention import CausalAttention
from foveal.layers.block import FeedForward
from foveal.layers.mlp import FUSED, GatedMLP
from foveal.layers.rotary import ORIGINAL, Rope, read_rope
from foveal.models.decoders.architecture import Architecture
from foveal.weights.source import Weights


class Phi3(Architecture):
    defaults = Architecture.defaults | {
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        ORIGINAL: 4096,
        "rms_norm_eps": 1e-5,
        "use_sliding_window": True,
    }

    def read_rope(self) -> Rope:
        """The first configs call longrope by other names."""
        aliases = dict.fromkeys(("su", "yarn"), "longrope")
        return read_rope(self.settings, self.heads.size, may_be_partial=True, aliases=aliases)

    def attention(self, weights: Weights, layer: int) -> CausalAttention:
        return self.build_attention(weights, layer, self.heads, ["qkv_proj"])

    def feed_forward(self, weights: Weights, layer: int) -> FeedForward:
        return GatedMLP(weights / "mlp", self.width, self.inner, self.activation, False, FUSED)
