"""Qwen2, whose queries, keys and values have biases, and Qwen3, which norms each head instead."""

from foveal.hub.settings import Settings
from foveal.layers.block import FeedForward
from foveal.layers.experts import ExpertsConfig, SparseMLP
from foveal.layers.rotary import Rope, read_rope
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
    norms_heads = True


class Qwen3Moe(Qwen3):
    defaults = Qwen2.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
    }

    @property
    def experts(self) -> ExpertsConfig:
        renormalizes = self.settings.get("norm_topk_prob", False)
        return ExpertsConfig.read(self.settings, self.activation, renormalizes)

    @property
    def active_inner(self) -> int:
        return self.experts.active_inner

    def slides(self, layer: int) -> bool:
        return True

    def feed_forward(self, weights: Weights, layer: int) -> FeedForward:
        is_dense = layer in self.settings.sizes("mlp_only_layers", [])
        if is_dense or (layer + 1) % self.settings.size("decoder_sparse_step", 1):
            return super().feed_forward(weights, layer)
        return SparseMLP(weights / "mlp", self.width, self.experts)


class Qwen3VL(Qwen3):
    """Qwen3 with positions on three axes, which the rotary pairs take in turn."""

    defaults = Qwen3.defaults | {"max_position_embeddings": 128_000, "rope_theta": 5e5}

    def read_rope(self) -> Rope:
        config = with_sections(self.settings, [24, 20, 20])
        return read_rope(config, self.heads.size, interleaves=True)


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    defaults = Qwen3Moe.defaults | {
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "max_position_embeddings": 128_000,
        "rope_theta": 5e5,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 4,
    }

    @property
    def experts(self) -> ExpertsConfig:
        self.settings.require("norm_topk_prob", True)
        return ExpertsConfig.read(self.settings, self.activation)


def with_sections(config: Settings, usual: list[int]) -> Settings:
    """A config that switches to another RoPE scaling often leaves mrope_section out."""
    rope = {"mrope_section": usual, **config.section("rope_parameters").values}
    return config.overridden({"rope_parameters": rope})
