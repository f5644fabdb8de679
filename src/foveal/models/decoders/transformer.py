"""The decoder of Llama, Mistral, Qwen2, Qwen3 and Gemma 2."""

import math
from functools import partial

from foveal.backends.ops import KVShape, Ops, Paging, Tensor
from foveal.hub.settings import Settings
from foveal.layers.attention import CausalAttention, Step
from foveal.layers.mlp import GatedMLP
from foveal.layers.norm import RMSNorm
from foveal.models.base import Family, Model
from foveal.models.decoders.llama import TransformerConfig
from foveal.utils.arrays import round_to_bfloat16
from foveal.weights.source import Weights


class Block:
    def __init__(self, c: TransformerConfig, weights: Weights, layer: int) -> None:
        self.attention_norm = _norm(c, weights / "input_layernorm")
        self.attention = CausalAttention(
            weights / "self_attn",
            c.width,
            c.heads,
            layer,
            c.scorings[layer],
            c.qkv_bias,
            c.out_bias,
            c.epsilon if c.head_norms else None,
        )
        mlp_norm = "pre_feedforward_layernorm" if c.gemma else "post_attention_layernorm"
        self.mlp_norm = _norm(c, weights / mlp_norm)
        self.mlp = GatedMLP(weights / "mlp", c.width, c.inner, c.activation, c.mlp_bias)

    def __call__(self, ops: Ops, x: Tensor, step: Step) -> Tensor:
        x = self.attention(ops, self.attention_norm(ops, x), step, residual=step.kept(ops, x))
        return self.mlp(ops, self.mlp_norm(ops, x), residual=x)


class SandwichBlock(Block):
    """Each branch's output is normed too, before it joins the residual stream."""

    def __init__(self, c: TransformerConfig, weights: Weights, layer: int) -> None:
        super().__init__(c, weights, layer)
        self.after_attention = _norm(c, weights / "post_attention_layernorm")
        self.after_mlp = _norm(c, weights / "post_feedforward_layernorm")

    def __call__(self, ops: Ops, x: Tensor, step: Step) -> Tensor:
        mixed = self.attention(ops, self.attention_norm(ops, x), step)
        x = self.after_attention(ops, mixed, residual=step.kept(ops, x))
        return self.after_mlp(ops, self.mlp(ops, self.mlp_norm(ops, x)), residual=x)


class Transformer:
    def __init__(self, config: Settings, body: Weights, head: Weights) -> None:
        """`config` has a `model_type`. `body` holds the layers, and `head` holds `lm_head`."""
        self.config = c = TransformerConfig.read(config)
        layers = len(c.scorings)
        self.width, self.vocab_size = c.width, c.vocab_size
        self.context_length, self.default_length = c.rope.context_length, c.rope.default_length
        self.position_axes = int(c.rope.axes.max()) + 1
        self.kv_shape = KVShape(layers, c.heads.kv, c.heads.size)
        projections = 2 * (c.heads.query + c.heads.kv) * c.heads.size + 3 * c.inner
        self.flops_per_token = 2.0 * layers * c.width * projections

        body.skip("*rotary_emb.inv_freq")
        is_tied = c.tied and body.tie("embed_tokens", head, "lm_head")
        self.embeddings = body.linear("embed_tokens", c.vocab_size, c.width)
        self.embedding_scale = math.sqrt(c.width) if c.gemma else 1.0
        if body.ops.precision == "bfloat16":  # As in training: 59.75 and not 59.87, for the 9b.
            self.embedding_scale = round_to_bfloat16(self.embedding_scale)
        block = SandwichBlock if c.gemma else Block
        self.blocks = [block(c, body / "layers" / i, i) for i in range(layers)]
        self.norm = _norm(c, body / "norm")
        self.head = self.embeddings if is_tied else head.linear("lm_head", c.vocab_size, c.width)

    def set_max_length(self, ops: Ops, length: int) -> None:
        self.frequencies = ops.tensor(self.config.rope.table(length))

    def embed(self, ops: Ops, ids: Tensor) -> Tensor:
        return ops.embed(self.embeddings, ids, self.embedding_scale)

    def __call__(
        self, ops: Ops, hidden: Tensor, positions: Tensor, paging: Paging, kept_rows: Tensor
    ) -> Tensor:
        step = Step(ops.rotary_angles(positions, self.frequencies), paging)
        for block in self.blocks[:-1]:
            hidden = block(ops, hidden, step)
        return self.blocks[-1](ops, hidden, step._replace(kept_rows=kept_rows))

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        logits = ops.linear(self.norm(ops, hidden), self.head)
        return ops.soft_cap(logits, self.config.logit_cap) if self.config.logit_cap else logits


def _norm(c: TransformerConfig, weights: Weights) -> RMSNorm:
    return RMSNorm(weights, c.width, c.epsilon, offset=1 if c.gemma else 0)


def _build(model_type: str, config: Settings, weights: Weights) -> Model:
    config = config.overridden({"model_type": model_type})
    return Model(Transformer(config, body=weights / "model", head=weights))


LLAMA = Family(partial(_build, "llama"))
MISTRAL = Family(partial(_build, "mistral"))
QWEN2 = Family(partial(_build, "qwen2"))
QWEN3 = Family(partial(_build, "qwen3"))
GEMMA2 = Family(partial(_build, "gemma2"), stop_tokens=("<end_of_turn>",))
