"""Gemma 2 and 3: a norm after each branch too, and a window in most layers or every other one."""

import math
from dataclasses import replace

from foveal.hub.settings import Settings
from foveal.layers.block import Block, DecoderLayer
from foveal.layers.rotary import Rope, read_context
from foveal.models.decoders.architecture import CAPS, FULL, SLIDING, Architecture, read_layers_rope
from foveal.weights.source import Weights


class Gemma2(Architecture):
    defaults = Architecture.defaults | {
        "vocab_size": 256_000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "use_sliding_window": True,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }
    activation_key = "hidden_activation"
    norm_offset = 1

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.embedding_scale = math.sqrt(self.width)

    def block(self, weights: Weights, layer: int) -> DecoderLayer:
        return self.sandwich(weights, layer)

    def sandwich(self, weights: Weights, layer: int) -> Block:
        return Block(
            self.norm(weights / "input_layernorm"),
            self.mixer(weights, layer),
            self.norm(weights / "pre_feedforward_layernorm"),
            self.feed_forward(weights, layer),
            after_mixer=self.norm(weights / "post_attention_layernorm"),
            after_feed_forward=self.norm(weights / "post_feedforward_layernorm"),
        )

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0


class Gemma3(Gemma2):
    defaults = (
        Gemma2.defaults
        | dict.fromkeys(CAPS)
        | {
            "vocab_size": 262_208,
            "max_position_embeddings": 131_072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window_pattern": 6,
        }
    )
    norms_heads = True

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.window_rope = self.rope_of(SLIDING, self.heads.size)

    def read_rope(self) -> Rope:
        return self.rope_of(FULL, self.heads.size)

    def rope_of(self, layer_type: str, head_dim: int) -> Rope:
        config = self.settings
        rope = read_layers_rope(config, layer_type, head_dim, config.values["rope_local_base_freq"])
        # Unlike other families' configs, these give the context as it is after scaling.
        return replace(rope, context_length=read_context(config))

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.settings.size("sliding_window_pattern") != 0


class Gemma3WithImages(Gemma3):
    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.attend_both_ways(FULL, SLIDING)
