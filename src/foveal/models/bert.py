"""BERT and RoBERTa: encoders that embed a text, or score a pair of texts."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np

from foveal.backends.ops import Ops, Paging, Scoring, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import LOOKAHEAD
from foveal.layers.block import CacheSpec, LayerCache
from foveal.layers.mlp import MLP, read_activation
from foveal.layers.norm import LayerNorm
from foveal.models.base import Family, Model, TokenInput, Tokens, later_rows
from foveal.models.rotary_encoder import read_heads
from foveal.utils.arrays import Indices
from foveal.weights.source import Heads, Weights

PLACES = "places"  # The input with each token's row in the table of positions and types.
UNUSED = ("*embeddings.position_ids", "*embeddings.token_type_ids", "cls.*", "lm_head.*")


class Layer:
    """A block that norms after each residual sum, and whose tokens all see each other."""

    def __init__(self, config: Settings, weights: Weights, heads: Heads, epsilon: float) -> None:
        width, own = heads.query * heads.size, weights / "attention"
        qkv = ("self.query", "self.key", "self.value")
        self.heads, self.qkv, self.out = own.attention(
            qkv, "output.dense", heads, width, qkv_bias=True, out_bias=True, is_cached=False
        )
        self.attention_norm = LayerNorm(own / "output.LayerNorm", width, epsilon)
        inner, activation = config.width("intermediate_size"), read_activation(config, "hidden_act")
        names = ("intermediate.dense", "output.dense")
        self.mlp = MLP(weights, width, inner, activation, names=names)
        self.mlp_norm = LayerNorm(weights / "output.LayerNorm", width, epsilon)

    def __call__(
        self, ops: Ops, x: Tensor, paging: Paging, lookahead: Tensor, kept_rows: Tensor | None
    ) -> Tensor:
        q, k, v = ops.split(ops.linear(x, self.qkv), self.heads.widths)
        mixed = ops.paged_attention(q, k, v, paging, 0, Scoring(self.heads.size**-0.5), lookahead)
        if kept_rows is not None:
            mixed, x = ops.gather_rows(mixed, kept_rows), ops.gather_rows(x, kept_rows)
        x = self.attention_norm(ops, ops.linear(mixed, self.out, residual=x))
        return self.mlp_norm(ops, self.mlp(ops, x, residual=x))


class Encoder:
    """A text runs whole in one step. No later step reads its keys, so all layers use one cache."""

    position_axes = 1

    def __init__(self, config: Settings, weights: Weights, is_roberta: bool, scores: bool) -> None:
        config.require("position_embedding_type", "absolute")
        config.require("is_decoder", False)
        self.width = width = config.width("hidden_size")
        self.vocab_size, shape = config.width("vocab_size"), read_heads(config)
        for pattern in UNUSED:
            weights.skip(pattern)
        is_bare = weights.checkpoint.has_prefix("embeddings.")
        body = weights if is_bare else weights / ("roberta" if is_roberta else "bert")
        epsilon = config.positive("layer_norm_eps", 1e-12)

        # RoBERTa's positions begin after its padding token's id, which is that token's position.
        self.padding = config.get("pad_token_id", 1) if is_roberta else -1
        self.positions = config.width("max_position_embeddings")
        types = config.count("type_vocab_size", 2)
        self.context_length = self.default_length = self.positions - self.padding - 1
        tables = body / "embeddings"
        self.embeddings = tables.vocabulary("word_embeddings", self.vocab_size, width)
        by_position = tables.array("position_embeddings.weight", self.positions, width)
        by_type = tables.array("token_type_embeddings.weight", types, width)
        self.table = weights.ops.tensor((by_type[:, None] + by_position).reshape(-1, width))
        self.has_types = types > 1
        self.norm = LayerNorm(tables / "LayerNorm", width, epsilon)

        blocks, depth = body / "encoder.layer", config.count("num_hidden_layers")
        self.layers = [Layer(config, blocks / i, shape, epsilon) for i in range(depth)]
        own = blocks.own_heads(shape.query, shape.kv)
        self.cache_specs: list[LayerCache] = [CacheSpec(len(own.kv), shape.size, 0, own.most_kv)]
        self.flops_per_token = (
            2.0 * depth * width * (4 * width + 2 * config.width("intermediate_size"))
        )
        self.inputs = {PLACES: TokenInput(1, self._places), LOOKAHEAD: TokenInput(1, later_rows)}

        if scores:
            require_one_label(config)
            scope, last = (
                (weights / "classifier", ".out_proj") if is_roberta else (body / "pooler", "")
            )
            self.dense = scope.linear("dense", width, width, bias=True)
            self.classifier = weights.linear(f"classifier{last}", 1, width, bias=True)
        body.skip("pooler.*")

    def set_max_length(self, ops: Ops, length: int) -> None:
        pass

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
        placed = ops.elementwise(ops.gather_rows(self.table, inputs[PLACES]), residual=hidden)
        hidden = self.norm(ops, placed)
        for layer in self.layers:
            kept = kept_rows if layer is self.layers[-1] else None
            hidden = layer(ops, hidden, paging, inputs[LOOKAHEAD], kept)
        return hidden

    def last_hidden_state(self, ops: Ops, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        """A cross-encoder's score. A soft cap of 1 is tanh."""
        return ops.linear(ops.soft_cap(ops.linear(hidden, self.dense), 1.0), self.classifier)

    def _places(self, parts: Sequence[Tokens]) -> Indices:
        ids = np.fromiter(chain(*(part.token_ids for part in parts)), np.int32)
        lengths, counts = [len(part.token_ids) for part in parts], ids != self.padding
        ends = counts.cumsum()
        before = (ends - counts)[np.cumsum(lengths) - lengths].repeat(lengths)
        places: Indices = (ends - before) * counts + self.padding
        if self.has_types:
            types = chain(*(p.token_types or [0] * len(p.token_ids) for p in parts))
            places += np.fromiter(types, np.int32) * self.positions
        return places.astype(np.int32)[:, None]


def require_one_label(config: Settings) -> None:
    labels = len(config.section("id2label").values) or config.size("num_labels", 2)
    if labels != 1:
        raise ModelError(f"{config.origin}: a cross-encoder has one label, not {labels}")


def _build(is_roberta: bool, scores: bool, config: Settings, weights: Weights) -> Model:
    encoder = Encoder(config, weights.of_decoder(), is_roberta, scores)
    return Model(encoder, two_way_tokens=encoder.context_length)


BERT = Family(partial(_build, False, False), task="embed")
BERT_CROSS_ENCODER = Family(partial(_build, False, True), task="score")
ROBERTA = Family(partial(_build, True, False), task="embed")
ROBERTA_CROSS_ENCODER = Family(partial(_build, True, True), task="score")
