"""Gemma 4's decoder. Its sizes differ in which of these they use: global layers with wider heads,
layers that read an earlier one's cache, an embedding for each layer, and experts beside the MLP."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import CausalAttention
from foveal.layers.block import Block, DecoderLayer, FeedForward, Mixer, Step, unchanged
from foveal.layers.experts import ExpertsConfig, SparseMLP
from foveal.layers.mlp import GatedMLP
from foveal.layers.norm import RMSNorm
from foveal.layers.rotary import Rope
from foveal.models.base import TokenInput, Tokens, takes_embedding
from foveal.models.decoders.architecture import FULL, SLIDING, PerLayerEmbeddings
from foveal.models.decoders.gemma import Gemma3
from foveal.utils.arrays import Floats
from foveal.weights.source import Heads, Weights

TABLE_ROWS = "per_layer_rows"


class Gemma4(Gemma3):
    defaults = Gemma3.defaults | {
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "query_pre_attn_scalar": 1,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }
    norm_offset = 0

    def __init__(self, config: Settings) -> None:
        config.require("use_bidirectional_attention", "vision")
        is_two_way = config.get("use_bidirectional_attention", "") == "vision"
        super().__init__(config.overridden({"use_bidirectional_attention": None}))
        self.settings.require("query_pre_attn_scalar", 1)
        self.settings.require("attn_logit_softcapping")
        if self.layer_types[-1] != FULL:
            raise ModelError(f"{config.origin}: the last of layer_types must be {FULL}")
        self.first_shared = self.layers - config.get("num_kv_shared_layers", 0)
        if self.first_shared < 1 or {*self.layer_types[: self.first_shared]} != {*self.layer_types}:
            raise ModelError(f"{config.origin}: num_kv_shared_layers leaves no cache to share")
        self.per_layer_width = self.settings.get("hidden_size_per_layer_input", 0)
        self.has_experts = config.get("enable_moe_block", False)
        if is_two_way:
            self.attend_both_ways(SLIDING)

    def read_rope(self) -> Rope:
        return self.rope_of(FULL, self.global_heads.size)

    @property
    def global_heads(self) -> Heads:
        """The hub's configs have two keys for these, and transformers saves them layer by layer."""
        config, size = self.settings, self.settings.count("global_head_dim")
        kv = config.count("num_global_key_value_heads", self.heads.kv)
        heads = Heads(
            self.heads.query, kv if config.get("attention_k_eq_v", False) else self.heads.kv, size
        )
        if "per_layer_config" not in config.values:
            return heads
        listed = config.section("per_layer_config")
        own = listed.section(next(iter(listed.values), ""))
        own.require_only(["head_dim", "num_key_value_heads"])
        expected = {i: own.values for i, kind in enumerate(self.layer_types) if kind == FULL}
        if (
            own.values
            and {int(k): v for k, v in listed.values.items() if k.isdecimal()} != expected
        ):
            raise ModelError(f"{listed.origin} must give the global layers, and one shape for all")
        kv = own.count("num_key_value_heads", self.heads.kv)
        size = own.count("head_dim", self.heads.size)
        return Heads(self.heads.query, kv, size)

    def layer_type(self, layer: int) -> str:
        return FULL if layer == self.layers - 1 else super().layer_type(layer)

    def attention(self, weights: Weights, layer: int) -> CausalAttention:
        kind = self.layer_types[layer]
        heads = self.global_heads if kind == FULL else self.heads
        if layer >= self.first_shared:
            weights.skip("[kv]_*")
            source = max(i for i in range(self.first_shared) if self.layer_types[i] == kind)
            return self.build_attention(weights, source, heads, ("q_proj", "", ""))
        keys_are_values = kind == FULL and self.settings.get("attention_k_eq_v", False)
        names = "q_proj", "k_proj", "" if keys_are_values else "v_proj"
        attention = self.build_attention(weights, layer, heads, names)
        attention.v_norm = RMSNorm.constant(weights.ops, heads.size, self.epsilon)
        return attention

    def feed_forward(self, weights: Weights, layer: int) -> FeedForward:
        is_wide = layer >= self.first_shared and self.settings.get("use_double_wide_mlp", False)
        inner = self.inner * (1 + is_wide)
        return GatedMLP(weights / "mlp", self.width, inner, self.activation, bias=False)

    def block(self, weights: Weights, layer: int) -> DecoderLayer:
        block = self.sandwich(weights, layer)
        if self.has_experts:
            both = BesideExperts(weights, self, block.before_feed_forward, block.feed_forward)
            block = replace(block, before_feed_forward=unchanged, feed_forward=both)
        branch = PerLayerBranch(weights, self, layer) if self.per_layer_width else None
        return Gemma4Block(block, branch, float(weights.array("layer_scalar", 1)[0]))

    def per_layer_embeddings(self, weights: Weights) -> PerLayerEmbeddings | None:
        return PerLayerTable(weights, self) if self.per_layer_width else None


class Gemma4Unified(Gemma4):
    defaults = Gemma4.defaults | {
        "sliding_window": 1024,
        "max_position_embeddings": 262_144,
        "hidden_size_per_layer_input": 0,
    }

    def __init__(self, config: Settings) -> None:
        key = "use_bidirectional_attention"
        super().__init__(config.with_defaults({key: "vision"}, nullable=config.values))


@dataclass(frozen=True)
class Gemma4Block:
    block: Block
    branch: "PerLayerBranch | None"
    scale: float

    @property
    def mixer(self) -> Mixer:
        return self.block.mixer

    def __call__(self, ops: Ops, x: Tensor, step: Step) -> Tensor:
        x = self.block(ops, x, step)
        return ops.elementwise(self.branch(ops, x, step) if self.branch else x, scale=self.scale)


class BesideExperts:
    """The dense MLP and the experts each read the residual stream through a norm of their own."""

    def __init__(self, weights: Weights, c: Gemma4, norm: FeedForward, dense: FeedForward) -> None:
        experts, router = ExpertsConfig.read(c.settings, c.activation), weights / "router"
        scales = router.array("per_expert_scale", experts.experts)
        self.before_dense, self.dense = norm, dense
        self.after_dense = c.norm(weights / "post_feedforward_layernorm_1")
        self.before_sparse = c.norm(weights / "pre_feedforward_layernorm_2")
        self.sparse = SparseMLP(weights, c.width, experts, "router.proj", scales=scales)
        self.after_sparse = c.norm(weights / "post_feedforward_layernorm_2")
        factors = router.array("scale", c.width) * np.float32(c.width**-0.5)
        self.before_router = RMSNorm.constant(weights.ops, c.width, c.epsilon, factors)

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        dense = self.after_dense(ops, self.dense(ops, self.before_dense(ops, x)), residual)
        sparse = self.sparse(ops, self.before_sparse(ops, x), routed_by=self.before_router(ops, x))
        return self.after_sparse(ops, sparse, dense)


class PerLayerTable:
    """Each layer's embedding is the token's row of a table plus a projection of the input."""

    def __init__(self, weights: Weights, c: Gemma4) -> None:
        width, config = c.layers * c.per_layer_width, c.settings
        config.require("vocab_size_per_layer_input", c.vocab_size)
        self.table = weights.on_demand("embed_tokens_per_layer", c.vocab_size, width)
        self.pad_id, self.table_scale = config.get("pad_token_id", 0), c.per_layer_width**0.5
        self.inputs = {TABLE_ROWS: TokenInput(width, self._rows, np.float32)}
        self.projection = weights.linear("per_layer_model_projection", width, c.width)
        # The projection should be divided by sqrt(width), which only its norm's epsilon can notice.
        scope = weights / "per_layer_projection_norm"
        self.norm = RMSNorm(scope, c.per_layer_width, c.epsilon * c.width)

    def __call__(self, ops: Ops, x: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        projected = self.norm(ops, ops.linear(x, self.projection))
        return ops.elementwise(inputs[TABLE_ROWS], scale=self.table_scale, residual=projected)

    def _rows(self, parts: Sequence[Tokens]) -> Floats:
        ids = np.concatenate([part.token_ids for part in parts], dtype=np.int32)
        return self.table(np.where(takes_embedding(parts), self.pad_id, ids))


class PerLayerBranch:
    def __init__(self, weights: Weights, c: Gemma4, layer: int) -> None:
        self.layer, self.activation = layer, c.activation
        self.widths = [c.per_layer_width] * c.layers
        self.gate = weights.linear("per_layer_input_gate", c.per_layer_width, c.width)
        self.projection = weights.linear("per_layer_projection", c.width, c.per_layer_width)
        self.norm = c.norm(weights / "post_per_layer_input_norm")

    def __call__(self, ops: Ops, x: Tensor, step: Step) -> Tensor:
        assert step.per_layer is not None
        own = step.kept(ops, ops.split(step.per_layer, self.widths)[self.layer])
        gated = ops.elementwise(ops.linear(x, self.gate), self.activation, own, scale=0.5**0.5)
        return self.norm(ops, ops.linear(gated, self.projection), residual=x)
