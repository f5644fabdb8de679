"""The scores of cross-attention, which give word times. Attention's kernels never keep them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from foveal.backends.backend import Backend
from foveal.backends.ops import Paging, Scoring, Tensor
from foveal.utils.arrays import Floats
from foveal.weights.precision import InMemory

Head: TypeAlias = tuple[int, int]  # Its layer, and its number there.


def cross_queries(
    ops: Backend, decode: Callable[[Backend], object], layers: Sequence[int]
) -> Tensor:
    """Returns these layers' scaled queries, side by side."""
    decode(cast(Backend, watching := _Watching(ops)))
    return ops.join([watching.queries[layer] for layer in layers])


def attention_scores(ops: Backend, queries: Floats, keys: Floats) -> Floats:
    """NumPy would multiply them on threads of its own, which fight the engine's for the cores."""
    matrix = ops.load_matrix([InMemory(np.ascontiguousarray(keys))])
    return ops.to_numpy(ops.linear(ops.tensor(queries), matrix))


class _Watching:
    """A back end that keeps the queries of each layer that brings no keys of its own."""

    def __init__(self, ops: Backend) -> None:
        self._ops, self.queries = ops, dict[int, Tensor]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def paged_attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        paging: Paging,
        layer: int,
        scoring: Scoring,
        *others: Tensor | None,
    ) -> Tensor:
        if k is None:
            self.queries[layer] = self._ops.elementwise(q, scale=scoring.scale)
        return self._ops.paged_attention(q, k, v, paging, layer, scoring, *others)
