"""Self-attention for decoders and for towers."""

from collections.abc import Sequence
from typing import NamedTuple

from foveal.backends.ops import Ops, Paging, Tensor
from foveal.weights.source import Weights


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Context(NamedTuple):
    """What every attention layer of a decoder needs to know about the step."""

    angles: Tensor
    paging: Paging


class _Projections:
    def __init__(self, weights: Weights, width: int, heads: Heads, bias: bool, out: str) -> None:
        q, kv = heads.query * heads.size, heads.kv * heads.size
        self.widths = (q, kv, kv)
        self.qkv = weights.fused({"q_proj": q, "k_proj": kv, "v_proj": kv}, width, bias)
        self.out = weights.linear(out, width, q, bias)
        self.head_dim = heads.size
        self.scale = heads.size**-0.5

    def project(self, ops: Ops, x: Tensor) -> Sequence[Tensor]:
        return ops.split(ops.linear(x, self.qkv), self.widths)


class CausalAttention(_Projections):
    def __init__(self, weights: Weights, width: int, heads: Heads, bias: bool, layer: int) -> None:
        super().__init__(weights, width, heads, bias, out="o_proj")
        self.layer = layer

    def __call__(self, ops: Ops, x: Tensor, context: Context, residual: Tensor) -> Tensor:
        q, k, v = self.project(ops, x)
        q, k = ops.rotary(q, context.angles), ops.rotary(k, context.angles)
        mixed = ops.paged_attention(q, k, v, context.paging, self.layer, self.scale)
        return ops.linear(mixed, self.out, residual=residual)


class TowerAttention(_Projections):
    def __init__(self, weights: Weights, width: int, heads: int) -> None:
        super().__init__(weights, width, Heads(heads, heads, width // heads), True, out="out_proj")

    def __call__(self, ops: Ops, x: Tensor, lengths: Sequence[int], residual: Tensor) -> Tensor:
        q, k, v = self.project(ops, x)
        mixed = ops.ragged_attention(q, k, v, lengths, self.head_dim, self.scale)
        return ops.linear(mixed, self.out, residual=residual)
