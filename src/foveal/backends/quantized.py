"""Quantized matrices on their way to a back end. A weight is its code's value times a scale."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Self

from foveal.utils.arrays import Array, Floats, Indices

INPUT_GROUP = 128  # As in csrc/formats/quantized_matrix.h.
MIN_BLOCK = 32  # Finer scales would take more memory than straddling saves.


class QuantScheme(NamedTuple):
    """Matrices that agree in this can be stacked."""

    table: tuple[float, ...] | None  # The values of 4-bit codes. None for signed bytes.
    block: int  # The inputs that share a scale.
    straddles: bool = False  # Whether a row may start in the middle of a block.
    rounds_inputs: bool = False  # To signed bytes, with a scale for each INPUT_GROUP of a row.
    has_bf16_scales: bool = False  # Whether bf16 holds every scale exactly.

    def blocks(self, inputs: int) -> int:
        """Counts the scales of one row."""
        return -(-inputs // self.block) + self.straddles

    def nbytes(self, outputs: int, inputs: int) -> int:
        scale_bytes = 2 if self.has_bf16_scales else 4
        return outputs * (inputs // (2 if self.table else 1) + scale_bytes * self.blocks(inputs))


class QuantizedRows(NamedTuple):
    """Each row stands alone: input k takes scale (k + block - split) // block."""

    codes: Array  # uint8 [row, input], one code to a byte.
    scales: Floats  # [row, block]
    splits: Indices  # [row]. How many inputs take the first scale, if blocks straddle rows.


class QuantizedMatrix(ABC):
    """What every format's reader yields. Cutting, stacking and the kernels know only this."""

    name: str
    shape: tuple[int, ...]  # Outputs, inputs.
    scheme: QuantScheme
    period = 1  # `rows` is only asked to cut at multiples of this, or at the end.
    first_row = 0  # The row of the stored matrix at which `quantized_pieces` starts.

    @abstractmethod
    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        """Yields the matrix in runs of whole rows."""

    def rows(self, start: int, count: int) -> Self:
        cut = copy.copy(self)
        cut.shape, cut.first_row = (count, *self.shape[1:]), self.first_row + start
        return cut
