"""Gemma 2: a window in every other layer, soft caps, and a norm after each branch too."""

import math

from foveal.hub.settings import Settings
from foveal.layers.block import Block
from foveal.layers.norm import RMSNorm
from foveal.models.decoders.architecture import Architecture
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

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.embedding_scale = math.sqrt(self.width)

    def block(self, weights: Weights, layer: int) -> Block:
        return Block(
            self.norm(weights / "input_layernorm"),
            self.mixer(weights, layer),
            self.norm(weights / "pre_feedforward_layernorm"),
            self.feed_forward(weights, layer),
            after_mixer=self.norm(weights / "post_attention_layernorm"),
            after_feed_forward=self.norm(weights / "post_feedforward_layernorm"),
        )

    def norm(self, weights: Weights) -> RMSNorm:
        return RMSNorm(weights, self.width, self.epsilon, offset=1)

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0
