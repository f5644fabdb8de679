"""Nomic's BERT: rotary positions, a gated MLP, and no bias in any linear layer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foveal.backends.ops import Ops, Paging, Scoring, Tensor
from foveal.hub.settings import Settings
from foveal.layers.attention import CausalAttention
from foveal.layers.block import Step
from foveal.layers.mlp import GatedMLP, read_activation
from foveal.layers.norm import LayerNorm
from foveal.layers.rotary import Rope, read_rope
from foveal.models.base import Family, Model, TokenInput, Tokens
from foveal.models.rotary_encoder import RotaryEncoder, read_heads
from foveal.utils.arrays import Indices
from foveal.weights.source import Weights

TYPES = "types"
# A config has Nomic's own names, those of transformers, or both.
OWN_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
    "max_position_embeddings": "max_trained_positions",
    "rope_theta": "rotary_emb_base",
}
DEFAULTS = {"layer_norm_eps": 1e-12, "max_position_embeddings": 2048, "rope_theta": 1000}
# Nomic's own code has variants, such as experts. These values ask for none of them.
PLAIN = {
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "causal", "prenorm"), False),
    **dict.fromkeys(("parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
    "moe_every_n_layers": 0,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    "rotary_emb_scale_base": None,
}


class Layer:
    """A block that norms after each residual sum."""

    def __init__(self, config: Settings, weights: Weights) -> None:
        width, epsilon = config.width("hidden_size"), config.positive("layer_norm_eps")
        heads = read_heads(config)
        self.mixer = CausalAttention(
            weights / "attn",
            width,
            heads,
            0,
            Scoring(heads.size**-0.5),
            qkv=["Wqkv"],
            out="out_proj",
        )
        self.attention_norm = LayerNorm(weights / "norm1", width, epsilon)
        inner = config.width("intermediate_size")
        activation, names = read_activation(config, "hidden_act", "silu"), ("fc12", "fc11", "fc2")
        self.mlp = GatedMLP(weights / "mlp", width, inner, activation, bias=False, names=names)
        self.mlp_norm = LayerNorm(weights / "norm2", width, epsilon)

    def __call__(self, ops: Ops, x: Tensor, step: Step) -> Tensor:
        x = self.attention_norm(ops, self.mixer(ops, x, step, step.kept(ops, x)))
        return self.mlp_norm(ops, self.mlp(ops, x, residual=x))


class NomicBert(RotaryEncoder):
    def __init__(self, config: Settings, weights: Weights) -> None:
        for key, plain in PLAIN.items():
            config.require(key, plain)
        own = {theirs: config.values.get(key) for theirs, key in OWN_KEYS.items()}
        config = config.with_defaults(own).with_defaults(DEFAULTS)
        depth, width = config.count("num_hidden_layers"), config.width("hidden_size")
        layers = [Layer(config, weights / "encoder.layers" / i) for i in range(depth)]
        trained, rope = _read_rope(config)
        super().__init__(config, layers, rope)
        self.default_length = min(trained, self.context_length)

        tables, types = weights / "embeddings", config.count("type_vocab_size", 2)
        self.embeddings = tables.vocabulary("word_embeddings", self.vocab_size, width)
        self.by_type = weights.ops.tensor(
            tables.array("token_type_embeddings.weight", types, width)
        )
        self.norm = LayerNorm(weights / "emb_ln", width, config.positive("layer_norm_eps"))
        self.inputs[TYPES] = TokenInput(1, _first_type)
        weights.skip("pooler.*")

    def embed(self, ops: Ops, ids: Tensor) -> Tensor:
        return ops.embed(self.embeddings, ids)

    def __call__(
        self,
        ops: Ops,
        hidden: Tensor,
        positions: Tensor,
        paging: Paging,
        kept_rows: Tensor,
        **inputs: Tensor,
    ) -> Tensor:
        typed = ops.elementwise(ops.gather_rows(self.by_type, inputs[TYPES]), residual=hidden)
        return super().__call__(ops, self.norm(ops, typed), positions, paging, kept_rows, **inputs)

    def last_hidden_state(self, ops: Ops, hidden: Tensor) -> Tensor:
        return hidden


def _read_rope(config: Settings) -> tuple[int, Rope]:
    """Returns the trained context too. Dynamic scaling begins beyond it, so there a model ends."""
    positions = config.size("max_position_embeddings")
    trained = min(positions, config.size("max_trained_positions", positions))
    is_dynamic = config.section("rope_parameters").get("rope_type", "") == "dynamic"
    if is_dynamic:
        config = config.overridden({"rope_parameters": {"rope_type": "default", "factor": 1}})
    rope = read_rope(config, read_heads(config).size)
    if is_dynamic or config.values.get("rotary_scaling_factor"):
        return trained, replace(rope, context_length=trained)
    longest = max(rope.context_length, config.width("n_positions", trained))
    return trained, replace(rope, context_length=longest)


def _first_type(parts: Sequence[Tokens]) -> Indices:
    return np.zeros((sum(len(part.token_ids) for part in parts), 1), np.int32)


def _build(config: Settings, weights: Weights) -> Model:
    return NomicBert(config, weights.of_decoder()).as_model()


FAMILY = Family(_build, task="embed")
