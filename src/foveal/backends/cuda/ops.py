"""The ops on a GPU. Those that only move rows are the reference's own.

Sums, logits and the residual stream are float32. What only a product will read, such as a norm's
output, is in the working precision. An addition or a rotation waits to see whether the next kernel
can do it on the way.

Experts, recurrent layers and some kinds of attention have no kernel, and run as the reference's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from foveal.backends.cuda import matrices, sampling
from foveal.backends.cuda.gpu import Gpu
from foveal.backends.cuda.graphs import GraphReplay
from foveal.backends.cuda.kernels import attention, rotary, rowwise
from foveal.backends.ops import (
    UNBOUNDED,
    Activation,
    Draw,
    Group,
    Input,
    Paging,
    Part,
    Precision,
    Scoring,
)
from foveal.backends.torch.ops import Matrix, TorchOps, activated
from foveal.utils.arrays import Array, Floats
from foveal.utils.notices import warn_once

NO_KERNEL = "%a has no GPU kernel yet, so this model runs slowly, and without CUDA graphs"


@dataclass(eq=False)
class Waiting:
    """`x` plus `addend`, or `x` turned by `angles`. With neither, the work is done."""

    x: Tensor
    addend: Tensor | None = None
    angles: Tensor | None = None

    def reads(self, other: Tensor) -> bool:
        inputs = (each for each in (self.x, self.addend) if each is not None)
        return any(each.untyped_storage() is other.untyped_storage() for each in inputs)

    def become(self, value: Tensor) -> None:
        self.x, self.addend, self.angles = value, None, None


Value: TypeAlias = Tensor | Waiting


class NotCapturable(Exception):
    """An op reads its indices on the host, which a CUDA graph cannot do."""


class CudaOps(TorchOps):
    def __init__(self, gpu: Gpu, precision: Precision, is_eager: bool = False) -> None:
        super().__init__(precision, gpu.device)
        self.gpu, self._is_eager = gpu, is_eager
        self.flops = 0.0  # This counts all the work that has been launched.
        self._is_capturing = False
        self._waiting: WeakSet[Waiting] = WeakSet()

    def tensor(self, values: Array) -> Tensor:
        return self.gpu.upload(values)

    def to_numpy(self, x: Value) -> Array:
        return self.gpu.download(self.finished(x).float())

    def finished(self, x: Value) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if x.addend is not None:
            x.become(x.x + x.addend)
        elif x.angles is not None:
            x.become(rotary.rotary(x.x, x.angles, self._dtype))
        return x.x

    def load_matrix(
        self,
        parts: Sequence[Part],
        bias: Floats | None = None,
        gated: bool = False,
        slim: bool = False,
        may_round: bool = False,
    ) -> Matrix:
        loaded = matrices.load_parts(self.gpu, parts, self._dtype)
        return Matrix(loaded, None if bias is None else self.tensor(bias), gated)

    def linear(  # type: ignore[override]
        self,
        x: Value,
        weight: Matrix,
        activation: Activation = "none",
        residual: Value | None = None,
    ) -> Value:
        x, added = self._rounded(x), None if residual is None else self.finished(residual)
        y = matrices.product(self.gpu, x, weight.parts)
        self.flops += 2 * y.numel() * x.shape[1]
        if weight.bias is None and activation == "none" and not weight.gated:
            return y if added is None else self._wait(Waiting(y, addend=added))
        if activation in ("sigmoid", "clamped_swiglu"):
            y = activated(y if weight.bias is None else y + weight.bias, activation, weight.gated)
            return self.elementwise(y, residual=added)
        dtype = self._dtype if activation != "none" and added is None else torch.float32
        return rowwise.epilogue(y, weight.bias, activation, weight.gated, added, dtype)

    def elementwise(
        self,
        x: Value,
        activation: Activation = "none",
        factor: Value | None = None,
        scale: float = 1.0,
        residual: Value | None = None,
        bounds: tuple[float, float] = UNBOUNDED,
    ) -> Tensor:
        x, factor, residual = map(self._widened, (x, factor, residual))
        return super().elementwise(x, activation, factor, scale, residual, bounds)

    def experts(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self._as_reference(super().experts, *arguments, **keywords)

    def causal_conv(self, *arguments: Any) -> Tensor:
        return self._as_reference(super().causal_conv, *arguments)

    def delta_rule(self, *arguments: Any) -> Tensor:
        return self._as_reference(super().delta_rule, *arguments)

    def rms_norm(
        self, x: Value, weight: Tensor, epsilon: float, residual: Value | None = None
    ) -> Tensor:
        return self._norm(x, weight, None, epsilon, residual)

    def layer_norm(
        self, x: Value, weight: Tensor, bias: Tensor, epsilon: float, residual: Value | None = None
    ) -> Tensor:
        return self._norm(x, weight, bias, epsilon, residual)

    def soft_cap(self, x: Value, cap: float) -> Tensor:
        return super().soft_cap(self.finished(x).float(), cap)

    def rotary(  # type: ignore[override]
        self, x: Value, angles: Tensor, head_dim: int = 0, distance: int = 0
    ) -> Value:
        if head_dim not in (0, angles.shape[1]) or 2 * distance not in (0, angles.shape[1]):
            return super().rotary(self._widened(x), angles, head_dim, distance)
        return self._wait(Waiting(self.finished(x), angles=angles))

    def paged_attention(
        self,
        q: Value,
        k: Value | None,
        v: Value | None,
        paging: Paging,
        layer: int,
        scoring: Scoring,
        lookahead: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (paging, layer), angles = paging.of_layer(layer), None
        is_plain = lookahead is None and sinks is None and isinstance(paging.cache, Tensor)
        if k is None or v is None or not is_plain:
            arguments = q, k, v, paging, layer, scoring, lookahead, sinks
            return self._as_reference(super().paged_attention, *arguments)
        if isinstance(q, Waiting) and isinstance(k, Waiting) and q.angles is k.angles is not None:
            angles = q.angles
            q, k = q.x, k.x
        q, k, v = map(self.finished, (q, k, v))
        turned = rotary.rotate_and_store(q, k, v, angles, paging, layer)
        return attention.paged_attention(turned, paging, layer, scoring, self.gpu.programs)

    def ragged_attention(
        self, q: Value, k: Value, v: Value, lengths: Sequence[int], head_dim: int, scale: float
    ) -> Tensor:
        runs = [*pairwise(accumulate(lengths, initial=0))]
        return self._attend(self._rounded(q), self._rounded(k), v, runs, runs, head_dim, scale)

    def cross_attention(self, q: Value, k: Value, v: Value, head_dim: int, scale: float) -> Tensor:
        q, k = self._rounded(q), self._rounded(k)
        return self._attend(q, k, v, [(0, len(q))], [(0, len(k))], head_dim, scale)

    def split(self, x: Value, widths: Sequence[int]) -> Sequence[Tensor]:
        return super().split(self.finished(x), widths)

    def join(self, parts: Sequence[Value]) -> Tensor:
        return super().join([*map(self.finished, parts)])

    def gather_rows(self, x: Value, rows: Tensor, interleaves: bool = False) -> Tensor:
        return super().gather_rows(self.finished(x), rows, interleaves)

    def scatter_rows(self, x: Value, rows: Tensor, values: Value, adds: bool = False) -> None:
        if len(rows):
            x = self._overwritable(x)
            super().scatter_rows(x, rows, self.finished(values).to(x.dtype), adds)

    def all_reduce(self, x: Value, group: Group) -> Tensor:
        group.all_reduce(x := self._overwritable(x).float().contiguous())
        return x

    def all_gather(self, x: Value, widths: Sequence[int], group: Group) -> Tensor:
        x = self.finished(x).float()
        group.all_gather(x, widths, out := x.new_empty(len(x), sum(widths)))
        return out

    def clear_winners(self, logits: Tensor) -> None:
        """No head is screened, so there is nothing to gain."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return sampling.sample(self.gpu, logits, draws)

    def record(self, function: Callable[..., Sequence[Value]], *inputs: Input) -> GraphReplay:
        def step(*tensors: Tensor) -> list[Tensor]:
            return [*map(self.finished, function(self, *tensors))]

        self._is_capturing = True
        try:
            return GraphReplay(self.gpu, step, inputs, self._is_eager)
        except NotCapturable:  # The warm-up run raises it, before any capture has begun.
            return GraphReplay(self.gpu, step, inputs, is_eager=True)
        finally:
            self._is_capturing = False

    def defer(self, function: Callable[[Any], Value]) -> "CudaDeferred":
        return CudaDeferred(self, partial(function, self))

    def _as_reference(self, op: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        warn_once(NO_KERNEL, op.__name__)
        if self._is_capturing:
            raise NotCapturable
        return op(
            *map(self._widened, arguments), **{k: self._widened(v) for k, v in keywords.items()}
        )

    def _widened(self, x: Any) -> Any:
        """Finishes an activation, in float32. Anything else stays as it is."""
        is_value = isinstance(x, Waiting) or (isinstance(x, Tensor) and x.is_floating_point())
        return self.finished(x).float() if is_value else x

    def _wait(self, value: Waiting) -> Waiting:
        self._waiting.add(value)
        return value

    def _overwritable(self, x: Value) -> Tensor:
        """Work that waits may still have to read it."""
        x = self.finished(x)
        for value in self._waiting:
            if value.reads(x):
                self.finished(value)
        return x

    def _rounded(self, x: Value) -> Tensor:
        return self.finished(x).to(self._dtype)

    def _norm(
        self, x: Value, weight: Tensor, bias: Tensor | None, epsilon: float, residual: Value | None
    ) -> Tensor:
        added = None if residual is None else self.finished(residual)
        dtype = self._dtype if added is None else torch.float32
        if isinstance(x, Tensor) or x.addend is None:
            return rowwise.norm(self.finished(x), None, weight, bias, epsilon, added, dtype)[1]
        total, normed = rowwise.norm(x.x, x.addend, weight, bias, epsilon, added, dtype)
        x.become(total)
        return normed

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Value,
        queries: Sequence[tuple[int, int]],
        keys: Sequence[tuple[int, int]],
        head_dim: int,
        scale: float,
    ) -> Tensor:
        """Each run of queries sees one run of keys."""
        tile = attention.Tiles.of(q, head_dim).queries
        runs = zip(queries, keys, strict=True)
        spans = [
            (row, end, *seen) for (start, end), seen in runs for row in range(start, end, tile)
        ]
        self.flops += 4 * tile * q.shape[1] * sum(end - start for *_, start, end in spans)
        table = self.tensor(np.array(spans, np.int32))
        return attention.full_attention(q, k, self._rounded(v), table, head_dim, scale)


class CudaDeferred:
    """Launches all its work at once, and does not wait for it."""

    memory_bytes = 0  # A trial run measures the real figure.

    def __init__(self, ops: CudaOps, work: Callable[[], Value]) -> None:
        self._ops, self._work = ops, work
        self.finished = False

    def advance(self, flops: float) -> float:
        before = self._ops.flops
        self._output, self.finished = self._ops.finished(self._work()).float(), True
        return max(self._ops.flops - before, 1)

    def result(self) -> Tensor:
        return self._output
