"""Self-attention for decoders and for towers."""

from collections.abc import Sequence
from typing import NamedTuple

from foveal.backends.ops import Ops, Scoring, Tensor
from foveal.layers.block import CacheSpec, Step
from foveal.layers.norm import RMSNorm
from foveal.weights.source import Heads, Weights

QKV = ("q_proj", "k_proj", "v_proj")


class Patches(NamedTuple):
    """What every attention layer of a tower needs to know about the view."""

    lengths: Sequence[int]  # Each run of this many patches attends only to itself.
    angles: Tensor | None = None


class CausalAttention:
    q_norm: RMSNorm | None = None  # A family may set these two, which norm each head.
    k_norm: RMSNorm | None = None

    def __init__(
        self,
        weights: Weights,
        width: int,
        heads: Heads,
        layer: int,
        scoring: Scoring,
        qkv_bias: bool = False,
        out_bias: bool = False,
    ) -> None:
        self.layer, self.scoring = layer, scoring
        self.heads, self.qkv, self.out = weights.attention(
            QKV, "o_proj", heads, width, qkv_bias, out_bias, is_cached=True
        )
        self.cache_spec = CacheSpec(self.heads.kv, heads.size, scoring.window)

    def __call__(self, ops: Ops, x: Tensor, step: Step, residual: Tensor | None = None) -> Tensor:
        q, k, v = ops.split(ops.linear(x, self.qkv), self.heads.widths)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(ops, q), self.k_norm(ops, k)
        q, k = ops.rotary(q, step.angles), ops.rotary(k, step.angles)
        mixed = ops.paged_attention(q, k, v, step.paging, self.layer, self.scoring)
        return ops.linear(step.kept(ops, mixed), self.out, residual=residual)


class TowerAttention:
    def __init__(
        self,
        weights: Weights,
        width: int,
        heads: int,
        out: str,
        qkv: Sequence[str] = QKV,
        bias: bool = True,
    ) -> None:
        self.heads, self.qkv, self.out = weights.attention(
            qkv, out, Heads(heads, heads, width // heads), width, bias, bias, is_cached=False
        )

    def __call__(self, ops: Ops, x: Tensor, patches: Patches, residual: Tensor) -> Tensor:
        q, k, v = ops.split(ops.linear(x, self.qkv), self.heads.widths)
        if patches.angles is not None:
            q, k = ops.rotary(q, patches.angles), ops.rotary(k, patches.angles)
        size = self.heads.size
        mixed = ops.ragged_attention(q, k, v, patches.lengths, size, size**-0.5)
        return ops.linear(mixed, self.out, residual=residual)
