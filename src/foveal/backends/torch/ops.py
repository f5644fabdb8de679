"""Each op as its definition, with no thought for speed."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from foveal.backends.eager import EagerDeferred, EagerReplay
from foveal.backends.ops import (
    BLOCK_TOKENS,
    Activation,
    Deferred,
    Draw,
    Group,
    Input,
    KVShape,
    Paging,
    Part,
    Precision,
    Replay,
    Rows,
    Scores,
    Scoring,
)
from foveal.backends.quantized import QuantizedMatrix
from foveal.backends.torch import quantized as quantized
from foveal.backends.torch import sampling
from foveal.utils.arrays import Array, Floats, Indices, clear_winners, to_float32, unpack_bits

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class Matrix(NamedTuple):
    parts: Sequence[Any]  # Each [outputs, inputs]: a tensor, or quantized.
    bias: Tensor | None
    gated: bool


class TorchOps:
    def __init__(self, precision: Precision, device: torch.device | None = None) -> None:
        self.precision, self._device = precision, device
        self._dtype: torch.dtype = getattr(torch, precision)
        # If several threads race to a process's first call, one can get MKL's low-accuracy kernel
        # (PyTorch issue 188792).
        torch.ones(1).cos().sin().exp().log().tanh().erf().sqrt()

    def progress(self) -> int:
        return int(time.process_time())  # PyTorch tells nothing from inside an op.

    def tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(np.array(values))

    def to_numpy(self, x: Tensor) -> Array:
        return x.numpy()

    def load_matrix(
        self,
        parts: Sequence[Part],
        bias: Floats | None = None,
        gated: bool = False,
        slim: bool = False,
    ) -> Matrix:
        loaded = [self._load_part(part) for part in parts]
        return Matrix(loaded, None if bias is None else self.tensor(bias), gated)

    def quantize(self, values: Floats, table: Floats, block: int) -> tuple[Array, Floats]:
        codes, scales = quantized.quantize(self.tensor(values), self.tensor(table), block)
        return codes.cpu().numpy(), scales.cpu().numpy()

    def kv_block_bytes(self, shape: KVShape) -> int:
        return 2 * BLOCK_TOKENS * math.prod(shape) * self._dtype.itemsize

    def new_kv_cache(self, shape: KVShape, blocks: int) -> Tensor:
        slots = blocks * BLOCK_TOKENS
        cache = torch.empty(
            shape.layers, 2, slots, *shape[1:], dtype=self._dtype, device=self._device
        )
        cache[:, :, -BLOCK_TOKENS:].zero_()
        return cache

    def commit_kv_block(self, cache: Tensor, block: int) -> int:
        return 0

    def embed(
        self, table: Matrix, ids: Tensor, scale: float = 1.0, rows: Rows | None = None
    ) -> Tensor:
        values: Tensor = table.parts[0]
        if rows is None:
            return values[ids].float() * scale
        own = (ids - rows.own.start).clamp(0, len(values) - 1)
        return torch.where((own + rows.own.start == ids)[:, None], values[own].float() * scale, 0)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        parts = [part if isinstance(part, Tensor) else part.decoded() for part in weight.parts]
        if any(getattr(part, "rounds_inputs", False) for part in weight.parts):
            x, values = quantized.rounded_inputs(x), torch.cat(parts)
        else:
            x, values = self._matrix_input(x), self._matrix_input(torch.cat(parts))
        y = functional.linear(x, values, weight.bias)
        if weight.gated:
            gate, up = y.chunk(2, dim=1)
            y = ACTIVATIONS[activation](gate) * up
        else:
            y = ACTIVATIONS[activation](y)
        return _plus(y, residual)

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        x = _heads(x, len(weight))
        y = x * torch.rsqrt(x.square().mean(dim=2, keepdim=True) + epsilon) * weight
        return _plus(y.flatten(1), residual)

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        epsilon: float,
        residual: Tensor | None = None,
    ) -> Tensor:
        return _plus(functional.layer_norm(x, weight.shape, weight, bias, epsilon), residual)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def rotary_angles(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        angles = (positions[:, :, None] * frequencies).sum(dim=1)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def rotary(self, x: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles[:, None].chunk(2, dim=2)
        first, second = _heads(x, angles.shape[1]).chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).flatten(1)

    def paged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, paging: Paging, layer: int, scoring: Scoring
    ) -> Tensor:
        paging, layer = paging.of_layer(layer)
        keys, values = paging.cache[layer]
        q, k, v = (_heads(x, keys.shape[2]) for x in (q, k, v))
        sequences = []
        for first_row, count, length, first_block in paging.sequences.tolist():
            rows, positions = slice(first_row, first_row + count), torch.arange(length)
            blocks = paging.block_ids[first_block + positions // BLOCK_TOKENS]
            slots = blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS
            keys[slots[-count:]] = k[rows].to(self._dtype)
            values[slots[-count:]] = v[rows].to(self._dtype)
            sequences.append((q[rows], slots))
        return torch.cat(
            [self._attend_causally(own, keys[at], values[at], scoring) for own, at in sequences]
        )

    def ragged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], head_dim: int, scale: float
    ) -> Tensor:
        runs = zip(*(torch.split(x, [*lengths]) for x in (q, k, v)), strict=True)
        return torch.cat([self.cross_attention(q, k, v, head_dim, scale) for q, k, v in runs])

    def cross_attention(
        self, q: Tensor, k: Tensor, v: Tensor, head_dim: int, scale: float
    ) -> Tensor:
        q, k, v = (self._matrix_input(_heads(x, head_dim)).transpose(0, 1)[None] for x in (q, k, v))
        # The fused form never holds all the scores, which a large photo could not afford.
        out = functional.scaled_dot_product_attention(q, k, v, scale=scale)
        return out[0].transpose(0, 1).flatten(1)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows].flatten(1)

    def scatter_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> None:
        x[rows] = values

    def all_reduce(self, x: Tensor, group: Group) -> Tensor:
        group.all_reduce(x.numpy())
        return x

    def all_gather(self, x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        out = x.new_empty(len(x), sum(widths))
        group.all_gather(x.numpy(), widths, out.numpy())
        return out

    def keep_only(self, logits: Tensor, row: int, allowed: bytes) -> None:
        logits[row].masked_fill_(~self.tensor(unpack_bits(allowed, logits.shape[1])), -torch.inf)

    def screening(self) -> "TorchOps":
        return self

    def clear_winners(self, logits: Tensor) -> list[int] | None:
        return clear_winners(logits.numpy())

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [sampling.draw_token(row, draw) for row, draw in zip(logits, draws, strict=True)]

    def score(self, logits: Tensor, rows: Indices, tokens: Indices, top: int) -> Scores:
        return sampling.score(logits[self.tensor(rows)], self.tensor(tokens).long(), top)

    def record(self, function: Callable[..., Sequence[Tensor]], *inputs: Input) -> Replay:
        return EagerReplay(self, function)

    def defer(self, function: Callable[[Any], Tensor]) -> Deferred:
        return EagerDeferred(self, function)

    def _load_part(self, part: Part) -> Tensor | quantized.QuantizedWeight:
        if isinstance(part, QuantizedMatrix):
            return quantized.QuantizedWeight(part)
        return torch.cat([torch.from_numpy(to_float32(p)).to(self._dtype) for p in part.pieces()])

    def _matrix_input(self, x: Tensor) -> Tensor:
        """Rounded to the working precision. Sums are float32 all the same."""
        return x.to(self._dtype).float()

    def _attend_causally(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """The queries are those of the last keys."""
        grouped = torch.unflatten(self._matrix_input(q), 1, (k.shape[1], -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, k.float()) * scoring.scale
        if scoring.cap:
            scores = self.soft_cap(scores, scoring.cap)
        age = torch.arange(len(k))[-len(q) :, None] - torch.arange(len(k))
        scores.masked_fill_((age < 0) | (age >= (scoring.window or len(k))), -torch.inf)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(dim=3), v.float()).flatten(1)


def _heads(x: Tensor, head_dim: int) -> Tensor:
    return torch.unflatten(x, 1, (-1, head_dim))


def _plus(x: Tensor, residual: Tensor | None) -> Tensor:
    return x if residual is None else x + residual
