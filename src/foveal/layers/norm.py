"""Normalisation layers."""

from foveal.backends.ops import Ops, Tensor
from foveal.weights.source import Weights


class RMSNorm:
    def __init__(self, weights: Weights, width: int, epsilon: float) -> None:
        self.weight = weights.vector("weight", width)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, epsilon: float) -> None:
        self.weight = weights.vector("weight", width)
        self.bias = weights.vector("bias", width)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)
