"""How layers get their weights: by checkpoint name, from a source that knows the storage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from foveal.arrays import Array, Floats
from foveal.backends.ops import Matrix, Ops, Part, Tensor
from foveal.errors import ModelError
from foveal.weights.bitsandbytes.nf4 import Quantizer
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.mistral import HalfSplit
from foveal.weights.safetensors_file import StoredTensor


class Heads(NamedTuple):
    query: int
    kv: int
    size: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        return self.query * self.size, self.kv * self.size, self.kv * self.size


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. `weights / "mlp"` goes one level down."""

    checkpoint: Checkpoint
    ops: Ops
    quantizer: Quantizer | None = None
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def first_of(self, *names: str) -> "Weights":
        """Goes down to the first name that has tensors. Savers differ in what they call a part."""
        scopes = [self / name for name in names]
        return next((s for s in scopes if self.checkpoint.has_prefix(s.prefix)), scopes[0])

    def array(self, name: str, *shape: int) -> Floats:
        """The values of a small tensor."""
        return self._take(name, *shape).read()

    def vector(self, name: str, size: int) -> Tensor:
        return self.ops.tensor(self.array(name, size))

    def linear(
        self, name: str, outputs: int, inputs: int | tuple[int, ...], bias: bool = False
    ) -> Matrix:
        """Also serves as an embedding table, and as a patch convolution's kernel."""
        row = (inputs,) if isinstance(inputs, int) else inputs
        weight = self._weight(name, (outputs, *row))
        return self.ops.load_matrix([weight], self._biases({name: outputs}) if bias else None)

    def gated(self, gate: str, up: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
        parts = [self._weight(name, (outputs, inputs)) for name in (gate, up)]
        biases = self._biases({gate: outputs, up: outputs}) if bias else None
        return self.ops.load_matrix(parts, biases, gated=True)

    def qkv(self, names: Sequence[str], heads: Heads, inputs: int, bias: bool = False) -> Matrix:
        """Queries, keys and values side by side, from three layers or from one that stacks them."""
        if len(names) == 1:
            return self.linear(names[0], sum(heads.widths), inputs, bias)
        outputs = dict(zip(names, heads.widths, strict=True))
        rotated = zip(outputs.items(), (heads.size, heads.size, 0), strict=True)
        parts = [self._weight(name, (n, inputs), head_dim) for (name, n), head_dim in rotated]
        return self.ops.load_matrix(parts, self._biases(outputs) if bias else None)

    def unstacked(self, weight: str, bias: str, count: int, size: int) -> list[Matrix]:
        """Square layers on different inputs, which one weight and one bias tensor stack."""
        stored, biases = self._take(weight, count * size, size), self.array(bias, count * size)
        return [
            self.ops.load_matrix([stored.rows(start, size)], biases[start : start + size])
            for start in range(0, count * size, size)
        ]

    def transposed(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A bare tensor that is stored inputs by outputs."""
        values = np.ascontiguousarray(self.array(name, inputs, outputs).T)
        return self.ops.load_matrix([_InMemory(values)])

    def skip(self, pattern: str) -> None:
        """Declares that the tensors matching a glob, if any, are not needed."""
        self.checkpoint.skip(self.prefix + pattern)

    def _take(self, name: str, *shape: int) -> StoredTensor:
        tensor = self.checkpoint.take(self.prefix + name, shape)
        if not isinstance(tensor, StoredTensor):
            raise ModelError(f"tensor {tensor.name} is quantized, which only a linear layer can be")
        return tensor

    def _weight(self, layer: str, shape: tuple[int, ...], rotated_head_dim: int = 0) -> Part:
        name = f"{self.prefix}{layer}.weight"
        tensor = self.checkpoint.take(name, shape)
        if not isinstance(tensor, StoredTensor):
            return tensor
        reorders = rotated_head_dim and self.checkpoint.rotates_neighbours
        ordered = HalfSplit(tensor, rotated_head_dim) if reorders else tensor
        return self.quantizer(name, ordered) if self.quantizer else ordered

    def _biases(self, outputs: dict[str, int]) -> Floats:
        return np.concatenate([self.array(f"{name}.bias", n) for name, n in outputs.items()])


@dataclass(frozen=True)
class _InMemory:
    values: Floats

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def pieces(self) -> Iterator[Array]:
        yield self.values
