"""LFM2 and 3: most layers mix tokens with a gated short convolution, and the rest attend."""

from dataclasses import replace

import numpy as np

from foveal.hub.settings import Settings
from foveal.layers.attention import CausalAttention
from foveal.layers.block import Block, FeedForward, Mixer
from foveal.layers.experts import ExpertsConfig, SparseMLP
from foveal.layers.mlp import GatedMLP
from foveal.layers.rotary import Rope
from foveal.layers.short_conv import MAX_TAPS, ShortConv
from foveal.models.decoders.architecture import FULL, SLIDING, Architecture, read_layers_rope
from foveal.weights.precision import Role
from foveal.weights.source import Outputs, Weights

CONV = "conv"
LINEARS = "w1", "w3", "w2"
SPELLINGS = {
    "norm_eps": "rms_norm_eps",
    "block_ff_dim": "intermediate_size",
    "tie_embedding": "tie_word_embeddings",
}


class Lfm(Architecture):
    defaults = Architecture.defaults | {
        "vocab_size": 65_536,
        "hidden_size": 2048,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
    }
    known_layer_types: tuple[str, ...] = (FULL, CONV)
    last_norm = "embedding_norm"

    def __init__(self, config: Settings) -> None:
        config.require("conv_bias", False)
        config.require("conv_L_cache", *range(2, MAX_TAPS + 1))
        usual = {SPELLINGS[key]: config.values[key] for key in SPELLINGS.keys() & config.values}
        super().__init__(config.overridden(usual))

    def block(self, weights: Weights, layer: int) -> Block:
        return Block(
            self.norm(weights / "operator_norm"),
            self.mixer(weights, layer),
            self.norm(weights / "ffn_norm"),
            self.feed_forward(weights / "feed_forward", layer),
        )

    def mixer(self, weights: Weights, layer: int) -> Mixer:
        if self.layer_types[layer] != CONV:
            return super().mixer(weights, layer)
        return ShortConv(weights / "conv", self.width, self.settings.count("conv_L_cache"), layer)

    def attention(self, weights: Weights, layer: int) -> CausalAttention:
        heads, scoring = self.heads, self.scorings[layer]
        attention = CausalAttention(weights, self.width, heads, layer, scoring, out="out_proj")
        attention.q_norm = self.norm(weights / "q_layernorm", heads.size)
        attention.k_norm = self.norm(weights / "k_layernorm", heads.size)
        return attention

    def feed_forward(self, weights: Weights, layer: int) -> FeedForward:
        return GatedMLP(weights, self.width, self.inner, "silu", False, LINEARS)


class Lfm2(Lfm):
    defaults = Lfm.defaults | {"hidden_size": 2560, "intermediate_size": 12_288}

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        if config.get("block_auto_adjust_ff_dim", True):
            scaled = int(config.positive("block_ffn_dim_multiplier", 1) * (2 * self.inner // 3))
            self.inner = scaled + -scaled % config.width("block_multiple_of", 256)

    def layer_type(self, layer: int) -> str:
        return FULL if layer in self.settings.sizes("full_attn_idxs", [layer]) else CONV


class Lfm2Moe(Lfm):
    defaults = Lfm.defaults | {
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_experts": 32,
        "num_experts_per_tok": 4,
    }

    @property
    def experts(self) -> ExpertsConfig:
        return ExpertsConfig.read(self.settings, "silu", self.settings.get("norm_topk_prob", True))

    @property
    def active_inner(self) -> int:
        return self.experts.active_inner

    def feed_forward(self, weights: Weights, layer: int) -> FeedForward:
        config, c = self.settings, self.experts
        if layer < config.get("num_dense_layers", 2):
            return super().feed_forward(weights, layer)
        bias = np.zeros(c.experts, np.float32)
        if config.get("use_expert_bias", True):
            bias = weights.array("expert_bias", c.experts)
        c = c._replace(routing=c.routing._replace(sigmoid_bias=weights.ops.tensor(bias)))
        scales = np.full(c.experts, config.positive("routed_scaling_factor", 1), np.float32)
        return SparseMLP(weights, self.width, c, scales=scales)


class Lfm3(Lfm):
    """It adds windows, a gate for each head, and a norm after each branch."""

    defaults = Lfm.defaults | {
        "vocab_size": 128_000,
        "intermediate_size": 7680,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_sliding_window": True,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
    }
    known_layer_types = (FULL, SLIDING, CONV)
    norms_heads = True

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.window_rope = read_layers_rope(self.settings, SLIDING, self.heads.size, 10_000)

    def read_rope(self) -> Rope:
        return read_layers_rope(self.settings, FULL, self.heads.size)

    def layer_type(self, layer: int) -> str:
        return CONV if layer % 2 or not layer else FULL if layer % 4 else SLIDING

    def block(self, weights: Weights, layer: int) -> Block:
        block = super().block(weights, layer)
        if not self.settings.get("use_sandwich_norm", True):
            return block
        after = [self.norm(weights / f"post_{branch}_norm") for branch in ("operator", "ffn")]
        return replace(block, after_mixer=after[0], after_feed_forward=after[1])

    def attention(self, weights: Weights, layer: int) -> CausalAttention:
        attention = self.build_attention(weights, layer, self.heads)
        if self.settings.get("use_attention_gate", True):
            name = "g_proj" if weights.checkpoint.has_prefix(f"{weights.prefix}g_") else "gate_proj"
            gates = Outputs(name, self.heads.query, [attention.own.query], Role.ATTENTION)
            attention.head_gates = weights.stacked([gates], self.width)
        return attention
