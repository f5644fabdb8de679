"""ModernBERT: a norm before each branch, a gated MLP, and a window in two layers of three."""

from functools import partial

from foveal.backends.ops import Ops, Scoring, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.attention import CausalAttention
from foveal.layers.block import Block, unchanged
from foveal.layers.mlp import GatedMLP, read_activation
from foveal.layers.norm import LayerNorm
from foveal.models.base import Family, Model
from foveal.models.bert import require_one_label
from foveal.models.decoders.architecture import FULL, SLIDING, read_layers_rope
from foveal.models.rotary_encoder import RotaryEncoder, read_heads
from foveal.weights.source import Weights

DEFAULTS = {
    "max_position_embeddings": 8192,
    "hidden_activation": "gelu",
    "classifier_activation": "gelu",
    "norm_eps": 1e-5,
    "local_attention": 128,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160_000,
    "local_rope_theta": 10_000,
}


class ModernBert(RotaryEncoder):
    def __init__(self, config: Settings, weights: Weights, scores: bool) -> None:
        config.require("rope_scaling")
        self.config = config = config.with_defaults(DEFAULTS, nullable=["local_rope_theta"])
        body = weights if weights.checkpoint.has_prefix("embeddings.") else weights / "model"
        blocks = [
            self._block(body / "layers" / layer, layer, kind)
            for layer, kind in enumerate(_layer_types(config))
        ]
        theta, size = config.positive("global_rope_theta"), read_heads(config).size
        local = config.positive("local_rope_theta", theta)
        rotary = config.overridden({"rope_theta": theta})
        ropes = (read_layers_rope(rotary, kind, size, local) for kind in (FULL, SLIDING))
        super().__init__(config, blocks, *ropes)

        tables, width = body / "embeddings", self.width
        self.embeddings = tables.vocabulary("tok_embeddings", self.vocab_size, width)
        self.first_norm, self.norm = self._norm(tables / "norm"), self._norm(body / "final_norm")
        if scores:
            require_one_label(config)
            bias = config.get("classifier_bias", False)
            self.dense = weights.linear("head.dense", width, width, bias)
            self.activation = read_activation(config, "classifier_activation")
            self.head_norm = self._norm(weights / "head.norm")
            self.classifier = weights.linear("classifier", 1, width, bias=True)
        for pattern in ("head.*", "decoder.*"):  # These predict masked tokens.
            weights.skip(pattern)

    def embed(self, ops: Ops, ids: Tensor) -> Tensor:
        return self.first_norm(ops, ops.embed(self.embeddings, ids))

    def last_hidden_state(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self.norm(ops, hidden)

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        """A cross-encoder's score."""
        normed = self.head_norm(ops, ops.linear(hidden, self.dense, self.activation))
        return ops.linear(normed, self.classifier)

    def _block(self, weights: Weights, layer: int, kind: str) -> Block:
        config = self.config
        width, heads = config.width("hidden_size"), read_heads(config)
        window = config.size("local_attention") // 2 + 1 if kind == SLIDING else 0
        scoring = Scoring(heads.size**-0.5, window=window)
        bias = config.get("attention_bias", False)
        attention = CausalAttention(
            weights / "attn", width, heads, layer, scoring, bias, bias, ["Wqkv"], out="Wo"
        )
        inner, bias = config.width("intermediate_size"), config.get("mlp_bias", False)
        activation = read_activation(config, "hidden_activation")
        return Block(
            self._norm(weights / "attn_norm") if layer else unchanged,
            attention,
            self._norm(weights / "mlp_norm"),
            GatedMLP(weights / "mlp", width, inner, activation, bias, names=("Wi", "Wo")),
        )

    def _norm(self, weights: Weights) -> LayerNorm:
        width, epsilon = self.config.width("hidden_size"), self.config.positive("norm_eps")
        return LayerNorm(weights, width, epsilon, self.config.get("norm_bias", False))


def _layer_types(config: Settings) -> list[str]:
    depth, period = config.count("num_hidden_layers"), config.size("global_attn_every_n_layers")
    types = config.get("layer_types", [SLIDING if i % period else FULL for i in range(depth)])
    if len(types) != depth or not all(each in (SLIDING, FULL) for each in types):
        raise ModelError(f"{config.origin}: layer_types must give {depth} of {SLIDING} or {FULL}")
    return types


def _build(scores: bool, config: Settings, weights: Weights) -> Model:
    return ModernBert(config, weights.of_decoder(), scores).as_model()


FAMILY = Family(partial(_build, False), task="embed")
CROSS_ENCODER = Family(partial(_build, True), task="score")
