"""Quantized matrices on their way to a back end. A weight is its code's value times a scale."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from foveal.utils.arrays import Array, Floats, Indices

INPUT_GROUP = 128  # As in csrc/formats/quantized_matrix.h.


class QuantScheme(NamedTuple):
    """Matrices that agree in this can be stacked."""

    table: tuple[float, ...] | None  # The values of 4-bit codes. None for signed bytes.
    block: int  # The inputs that share a scale.
    straddles: bool = False  # Whether a row may start in the middle of a block.
    rounds_inputs: bool = False  # To signed bytes, with a scale for each INPUT_GROUP of a row.

    def blocks(self, inputs: int) -> int:
        """The scales of one row."""
        return -(-inputs // self.block) + self.straddles

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs // (2 if self.table else 1) + 4 * self.blocks(inputs))


class QuantizedRows(NamedTuple):
    """Each row stands alone: input k takes scale (k + block - split) // block."""

    codes: Array  # uint8 [row, input], one code to a byte.
    scales: Floats  # [row, block]
    splits: Indices  # [row]. How many inputs take the first scale, if blocks straddle rows.


class QuantizedMatrix(ABC):
    shape: tuple[int, ...]  # Outputs, inputs.
    scheme: QuantScheme

    @abstractmethod
    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        """Runs of whole rows."""
