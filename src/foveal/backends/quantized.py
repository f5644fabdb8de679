"""Quantized matrices on their way to a back end: weight = its code's value * scale - minimum."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np

from foveal.backends.bit_packing import BYTES, BitPacking
from foveal.backends.grid import BLOCK, Grid
from foveal.utils.arrays import E4M3, Array, Floats, Indices, to_float32

T = TypeVar("T")

MIN_GROUP = 16  # The fast kernels need this many neighbouring inputs to share a scale.
# By their names in safetensors, with the types of their arrays. Nibbles are given one to a byte.
NUMBERS: dict[str, type[np.generic]] = {
    "F32": np.float32,
    "BF16": np.uint16,
    "F16": np.float16,
    "F8_E4M3": np.uint8,
    "F8_E8M0": np.uint8,
    "I8": np.int8,
    "U8": np.uint8,
    "U4": np.uint8,
    "ODD4": np.uint8,  # n stands for 2n + 1.
}


class Factor(NamedTuple):
    """A number for each `span` inputs of a row, which is held in the type that it is stored in."""

    type: str
    span: int

    def nbytes(self, count: int) -> int:
        return (
            -(-count // 2) if self.type in ("U4", "ODD4") else count * NUMBERS[self.type](0).nbytes
        )

    def values(self, numbers: Array) -> Floats:
        if self.type == "ODD4":
            return numbers * np.float32(2) + np.float32(1)
        if self.type == "F8_E8M0":
            return (numbers.astype(np.uint32) << 23).view(np.float32)
        return E4M3[numbers] if self.type == "F8_E4M3" else to_float32(numbers)


class QuantScheme(NamedTuple):
    """Matrices that agree in this can be stacked.

    A scale is a fine factor, perhaps times a coarse float that covers whole spans of the first.
    A minimum is the same, with the fine span of the scales.
    """

    bits: int
    scales: tuple[Factor, ...]
    minima: tuple[Factor, ...] = ()
    has_zero_points: bool = False  # Whether a minimum is its one factor times the one of the scale.
    table: tuple[float, ...] | None = None  # The values of 4-bit codes that are not integers.
    is_fp8: bool = False
    straddles: bool = False  # Whether a row may start in the middle of a span.
    order: bytes | None = None  # As int32, the input of each column of codes. -1 is a zero.
    input_block: int = 0  # Inputs are rounded to bytes, with a scale for this many. 0 keeps them.
    table_step: float = 1.0  # With rounded inputs, the table has whole multiples of this.
    grid: Grid | None = None  # The rows' packing, which the native back end keeps.

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.scales + self.minima

    @property
    def block(self) -> int:
        """The inputs that share a scale."""
        return self.scales[0].span

    @property
    def zero(self) -> int:
        """The code of the integer 0, or the byte that stands for it in a table of integers."""
        if self.table:
            return 16 if max(map(abs, self.table)) < 16 * self.table_step else 128
        return 0 if self.minima and self.bits < 8 else 1 << self.bits - 1

    @property
    def values(self) -> Floats:
        """The value of each code."""
        if self.table or self.is_fp8:
            return E4M3 if self.is_fp8 else np.array(self.table, np.float32)
        return np.arange(-self.zero, (1 << self.bits) - self.zero, dtype=np.float32)

    @property
    def input_order(self) -> Indices | None:
        return None if self.order is None else np.frombuffer(self.order, np.int32)

    def depth(self, inputs: int) -> int:
        """Counts the codes of one row."""
        return inputs if self.order is None else len(self.order) // 4

    def is_regular(self, inputs: int) -> bool:
        """Whether a row is whole runs of MIN_GROUP codes, each with one scale."""
        depth = self.depth(inputs)
        return not (self.straddles or depth % MIN_GROUP or min(self.block, depth) % MIN_GROUP)

    def numbers(self, factor: Factor, inputs: int) -> int:
        """Counts a factor's numbers in one row."""
        return -(-self.depth(inputs) // factor.span) + self.straddles

    def code_bytes(self, depth: int) -> int:
        """Of one row."""
        return depth // BLOCK * self.grid.block_bytes if self.grid else depth * self.bits // 8

    def nbytes(self, outputs: int, inputs: int) -> int:
        numbers = sum(factor.nbytes(self.numbers(factor, inputs)) for factor in self.factors)
        return outputs * (self.code_bytes(self.depth(inputs)) + numbers)

    def scales_and_minima(self, each: Sequence[T]) -> tuple[list[T], list[T]]:
        """Sorts one thing for each of `factors` into the two products."""
        scales, minima = [*each[: len(self.scales)]], [*each[len(self.scales) :]]
        return scales, minima + scales * self.has_zero_points

    def multiplied_out(self, factors: Sequence[Array]) -> tuple[Floats, Floats | None]:
        """The scale and the minimum of each block of some rows."""
        starts = np.arange(factors[0].shape[1]) * self.block
        values = [
            factor.values(numbers)[:, starts // factor.span]
            for factor, numbers in zip(self.factors, factors, strict=True)
        ]
        scales, minima = (np.asarray(math.prod(each)) for each in self.scales_and_minima(values))
        return scales, minima if self.minima else None


class QuantizedRows(NamedTuple):
    codes: Array  # uint8 [row, byte]
    factors: tuple[Array, ...]  # [row, number], for each of the scheme's.
    packing: BitPacking | Grid = BYTES
    # If blocks straddle rows, input k of a row takes scale (k + block - its split) // block.
    splits: Indices | None = None

    def picked(self, rows: slice | Indices) -> "QuantizedRows":
        factors = tuple(numbers[rows] for numbers in self.factors)
        splits = None if self.splits is None else self.splits[rows]
        return QuantizedRows(self.codes[rows], factors, self.packing, splits)


class QuantizedMatrix(ABC):
    """What every format's reader yields. Cutting, stacking and the kernels know only this."""

    name: str
    shape: tuple[int, ...]  # Outputs, inputs.
    scheme: QuantScheme
    expects_rounded_inputs = False  # Whether the engine that the format was made for rounds them.
    period = 1  # `rows` is only asked to cut at multiples of this, or at the end.
    first_row = 0  # The row of the stored matrix at which `quantized_pieces` starts.

    @abstractmethod
    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        """Yields the matrix in runs of whole rows."""

    @property
    def depth(self) -> int:
        return self.scheme.depth(math.prod(self.shape[1:]))

    def like(self, source: "QuantizedMatrix", shape: tuple[int, ...] | None = None) -> None:
        """Starts a matrix that is a view of another."""
        self.name, self.shape, self.scheme = source.name, shape or source.shape, source.scheme
        self.period, self.expects_rounded_inputs = source.period, source.expects_rounded_inputs

    def rows(self, start: int, count: int) -> Self:
        cut = copy.copy(self)
        cut.shape, cut.first_row = (count, *self.shape[1:]), self.first_row + start
        return cut


def dequantized(scheme: QuantScheme, rows: QuantizedRows, inputs: int) -> Floats:
    """The weights of some rows, for the few places that need them as floats."""
    depth, (scales, minima) = scheme.depth(inputs), scheme.multiplied_out(rows.factors)
    skipped = 0 if rows.splits is None else scheme.block - rows.splits[:, None]
    blocks = (np.arange(depth)[None] + skipped) // scheme.block
    weights = scheme.values[rows.packing.unpack(rows.codes, depth)]
    weights *= np.take_along_axis(scales, blocks, axis=1)
    if minima is not None:
        weights -= np.take_along_axis(minima, blocks, axis=1)
    if (order := scheme.input_order) is None:
        return weights
    return weights[:, np.argsort(order)[depth - inputs :]]
