"""The linear layers of Gemma 4's towers."""

from foveal.backends.ops import UNBOUNDED, Matrix, Ops, Tensor
from foveal.weights.source import Weights


class ClippedLinear:
    """The smaller models clamp each layer's inputs and outputs, as they did in training."""

    def __init__(self, weights: Weights, matrix: Matrix, is_clipped: bool) -> None:
        self.matrix, self.bounds = matrix, [UNBOUNDED, UNBOUNDED]
        for place, side in enumerate(("input", "output") if is_clipped else ()):
            low, high = (float(weights.array(f"{side}_{end}")) for end in ("min", "max"))
            self.bounds[place] = low, high

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        before, after = self.bounds
        x = ops.linear(x if before == UNBOUNDED else ops.elementwise(x, bounds=before), self.matrix)
        return x if after == UNBOUNDED else ops.elementwise(x, bounds=after)
