"""A back end for one rank. It adds the collectives, so that no model has to know of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from foveal.backends.backend import Backend, Deferred, Group, Input, Replay, Rows
from foveal.backends.ops import Activation, Experts, Matrix, Routing, Tensor


@dataclass(frozen=True)
class SplitByInputs(Matrix):
    """Each rank's product is a part of the sum. Only the first rank has the bias."""

    own: Matrix


@dataclass(frozen=True)
class SplitByVocabulary(Matrix):
    own: Matrix
    shares: Sequence[range]  # Each rank's run of tokens.


@dataclass(frozen=True)
class SplitByHeads(Tensor):
    """The weight of a norm over heads that the ranks split. Each gathers the others' first."""

    whole: Tensor
    shares: Sequence[range]  # Each rank's run of features. Ranks that share a head have equal ones.


@dataclass(frozen=True)
class SplitExperts(Experts):
    """Each rank has some inner features of every expert, so all ranks get equal work."""

    own: Experts


def sharded(ops: Backend, group: Group | None) -> Backend:
    return cast(Backend, _ShardedOps(ops, group)) if group else ops


class _ShardedOps:
    def __init__(self, ops: Backend, group: Group) -> None:
        self._ops, self._group = ops, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Matrix, ids: Tensor, scale: float = 1.0) -> Tensor:
        if not isinstance(table, SplitByVocabulary):
            return self._ops.embed(table, ids, scale)
        rows = Rows(table.shares[self._group.rank], table.shares[-1].stop)
        return self._ops.all_reduce(self._ops.embed(table.own, ids, scale, rows), self._group)

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        ops, group = self._ops, self._group
        if isinstance(weight, SplitByInputs) and activation == "none":
            return self._summed(partial(ops.linear, x, weight.own, activation), residual)
        if isinstance(weight, SplitByVocabulary) and residual is None:
            widths = [len(rows) for rows in weight.shares]
            return ops.all_gather(ops.linear(x, weight.own, activation), widths, group)
        return ops.linear(x, weight, activation, residual)

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        experts: SplitExperts,
        routing: Routing,
        activation: Activation,
        residual: Tensor | None = None,
    ) -> Tensor:
        own = partial(self._ops.experts, x, logits, experts.own, routing, activation)
        return self._summed(own, residual)

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        ops, group = self._ops, self._group
        if not (isinstance(weight, SplitByHeads) and residual is None):
            return ops.rms_norm(x, weight, epsilon, residual)
        widths, own = [*map(len, weight.shares)], weight.shares[group.rank]
        x, total = ops.all_gather(x, widths, group), weight.shares[-1].stop
        if sum(widths) > total:
            x = ops.join([*dict(zip(weight.shares, ops.split(x, widths), strict=True)).values()])
        normed = ops.rms_norm(x, weight.whole, epsilon)
        return ops.split(normed, [own.start, len(own), total - own.stop])[1]

    def screening(self) -> Backend:
        return sharded(self._ops.screening(), self._group)

    def record(self, function: Callable[..., Sequence[Tensor]], *inputs: Input) -> Replay:
        return self._ops.record(lambda ops, *x: function(sharded(ops, self._group), *x), *inputs)

    def defer(self, function: Callable[[Backend], Tensor]) -> Deferred:
        return self._ops.defer(lambda ops: function(sharded(ops, self._group)))

    def _summed(self, own: Callable[[Tensor | None], Tensor], residual: Tensor | None) -> Tensor:
        """The first rank adds the residual stream to its part, unless the sum would round it."""
        ops, group = self._ops, self._group
        if residual is not None and ops.reduces_in_working_precision:
            return ops.elementwise(ops.all_reduce(own(None), group), residual=residual)
        return ops.all_reduce(own(None if group.rank else residual), group)
