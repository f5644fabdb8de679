"""Mistral: Llama with a sliding window in every layer.

Mixtral has experts in the place of its MLPs, and Ministral 3 sharpens late queries.
"""

from collections.abc import Sequence

import numpy as np

from foveal.hub.settings import Settings
from foveal.layers.attention import QUERY_SCALE, CausalAttention
from foveal.layers.block import FeedForward
from foveal.layers.experts import ExpertsConfig, SparseMLP
from foveal.layers.rotary import ORIGINAL
from foveal.models.base import TokenInput, Tokens, positions
from foveal.models.decoders.architecture import Architecture
from foveal.utils.arrays import Floats
from foveal.weights.source import Weights

BETA = "llama_4_scaling_beta"


class Mistral(Architecture):
    defaults = Architecture.defaults | {
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "use_sliding_window": True,
    }


class Mixtral(Mistral):
    defaults = Mistral.defaults | {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    @property
    def active_inner(self) -> int:
        return ExpertsConfig.read(self.settings, self.activation).active_inner

    def feed_forward(self, weights: Weights, layer: int) -> FeedForward:
        scope = weights.first_of("block_sparse_moe", "mlp")
        return SparseMLP(scope, self.width, ExpertsConfig.read(self.settings, self.activation))


class Ministral3(Mistral):
    defaults = Mistral.defaults | {
        "vocab_size": 131_072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    def __init__(self, config: Settings) -> None:
        key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
        rope = config.section(key)
        self._beta, self._original = rope.get(BETA, 0.0), rope.size(ORIGINAL)
        # transformers saves a copy of the context's length beside the scaling.
        super().__init__(config.overridden({key: {BETA: None, "max_position_embeddings": None}}))
        self.inputs[QUERY_SCALE] = TokenInput(1, self._query_scales, np.float32, reads_ids=False)

    def attention(self, weights: Weights, layer: int) -> CausalAttention:
        attention = super().attention(weights, layer)
        attention.scales_queries = True
        return attention

    def _query_scales(self, parts: Sequence[Tokens]) -> Floats:
        contexts = positions(1, parts) // self._original
        return np.asarray(1 + self._beta * np.log1p(contexts), np.float32)
