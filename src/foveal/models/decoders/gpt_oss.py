"""gpt-oss: experts with a clamped gate, a window in every other layer, and attention sinks."""

from foveal.backends.ops import SWIGLU_LIMIT
from foveal.layers.attention import CausalAttention
from foveal.layers.block import FeedForward
from foveal.layers.experts import ExpertsConfig, SparseMLP
from foveal.layers.rotary import Rope, read_rope
from foveal.models.decoders.architecture import Architecture
from foveal.weights.source import Weights

USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Architecture):
    defaults = Architecture.defaults | {
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "attention_bias": True,
        "sliding_window": 128,
        "use_sliding_window": True,
        "num_experts_per_tok": 4,
    }

    def read_rope(self) -> Rope:
        usual = {} if self.settings.values.get("rope_scaling") else {"rope_parameters": USUAL_ROPE}
        return read_rope(self.settings.with_defaults(usual), self.heads.size)

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def attention(self, weights: Weights, layer: int) -> CausalAttention:
        attention = super().attention(weights, layer)
        sinks = weights.array("sinks", self.heads.query)
        attention.sinks = weights.ops.tensor(sinks[attention.own.query])
        return attention

    def feed_forward(self, weights: Weights, layer: int) -> FeedForward:
        self.settings.require("swiglu_limit", SWIGLU_LIMIT)
        self.settings.require("swiglu_alpha", 1.702)
        experts = ExpertsConfig.read(self.settings, "clamped_swiglu")
        return SparseMLP(weights / "mlp", self.width, experts, router="router", bias=True)

    @property
    def active_inner(self) -> int:
        return self.inner * self.settings.count("num_experts_per_tok")
