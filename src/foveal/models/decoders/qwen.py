"""Qwen2, whose queries, keys and values have biases, and Qwen3, which norms each head instead."""

from foveal.hub.settings import Settings
from foveal.layers.attention import CausalAttention
from foveal.layers.norm import RMSNorm
from foveal.models.decoders.architecture import Architecture
from foveal.weights.source import Weights


class Qwen2(Architecture):
    defaults = Architecture.defaults | {
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.qkv_bias, self.out_bias = True, False


class Qwen3(Architecture):
    defaults = Qwen2.defaults | {"head_dim": 128}

    def attention(self, weights: Weights, layer: int) -> CausalAttention:
        attention = super().attention(weights, layer)
        attention.q_norm = RMSNorm(weights / "q_norm", self.heads.size, self.epsilon)
        attention.k_norm = RMSNorm(weights / "k_norm", self.heads.size, self.epsilon)
        return attention
