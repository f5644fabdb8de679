"""How layers get their weights: by checkpoint name, from a source that knows the storage."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from foveal.arrays import Floats
from foveal.backends.ops import Matrix, Ops, Tensor
from foveal.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. `weights / "mlp"` goes one level down."""

    checkpoint: Checkpoint
    ops: Ops
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def vector(self, name: str, size: int) -> Tensor:
        return self.ops.tensor(self.checkpoint.take(self.prefix + name, (size,)).read())

    def linear(
        self, name: str, outputs: int, inputs: int | tuple[int, ...], bias: bool = False
    ) -> Matrix:
        """Also serves as an embedding table, and as a patch convolution's kernel."""
        return self._matrix({name: outputs}, inputs, bias, gated=False)

    def fused(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Matrix:
        """Several layers on one input, with their outputs side by side."""
        return self._matrix(outputs, inputs, bias, gated=False)

    def gated(self, gate: str, up: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
        return self._matrix({gate: outputs, up: outputs}, inputs, bias, gated=True)

    def skip(self, pattern: str) -> None:
        """Declares that the tensors matching a glob, if any, are not needed."""
        self.checkpoint.skip(self.prefix + pattern)

    def _matrix(
        self, outputs: Mapping[str, int], inputs: int | tuple[int, ...], bias: bool, gated: bool
    ) -> Matrix:
        row = (inputs,) if isinstance(inputs, int) else inputs
        take = self.checkpoint.take
        parts = [take(f"{self.prefix}{name}.weight", (n, *row)) for name, n in outputs.items()]
        biases: Floats | None = None
        if bias:
            stored = [take(f"{self.prefix}{name}.bias", (n,)) for name, n in outputs.items()]
            biases = np.concatenate([tensor.read() for tensor in stored])
        return self.ops.load_matrix(parts, biases, gated)
