"""Normalisation layers."""

from typing import Literal, Self

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.utils.arrays import Floats
from foveal.weights.source import Heads, Weights


class RMSNorm:
    def __init__(self, weights: Weights, width: int, epsilon: float, offset: float = 0) -> None:
        """Multiplies by the stored weight plus `offset`."""
        self.weight = weights.ops.tensor(weights.array("weight", width) + np.float32(offset))
        self.epsilon = epsilon

    @classmethod
    def constant(cls, ops: Ops, width: int, epsilon: float, factor: float | Floats = 1) -> Self:
        """A norm that has no weight of its own in the checkpoint."""
        norm = cls.__new__(cls)
        norm.weight, norm.epsilon = ops.tensor(np.full(width, factor, np.float32)), epsilon
        return norm

    @classmethod
    def over_heads(
        cls, weights: Weights, heads: Heads, kind: Literal["query", "kv"], epsilon: float
    ) -> Self:
        """One norm over all of a layer's queries, or over all of its keys."""
        norm = cls.__new__(cls)
        norm.weight, norm.epsilon = weights.over_heads("weight", heads, kind), epsilon
        return norm

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon, residual)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, epsilon: float, bias: bool = True) -> None:
        self.weight = weights.vector("weight", width)
        zeros = np.zeros(width, np.float32)
        self.bias = weights.vector("bias", width) if bias else weights.ops.tensor(zeros)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon, residual)
