"""Some rows or columns of a checkpoint's matrix. A weight has the same value in any cut."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from foveal.backends.backend import Part
from foveal.backends.quantized import MIN_GROUP, Factor, QuantizedMatrix, QuantizedRows
from foveal.utils.arrays import Array, Indices
from foveal.weights.safetensors_file import StoredTensor


def cut_rows(whole: StoredTensor | QuantizedMatrix, rows: range) -> Part:
    if len(rows) == whole.shape[0]:
        return whole
    if isinstance(whole, QuantizedMatrix):
        return _QuantizedRows(whole, rows)
    return whole.rows(rows.start, len(rows))


def cut_columns(whole: StoredTensor | QuantizedMatrix, columns: range) -> Part:
    if isinstance(whole, QuantizedMatrix):
        return _QuantizedColumns(whole, columns)
    return _Columns(whole, columns)


@dataclass(frozen=True)
class _Columns:
    whole: StoredTensor
    columns: range

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape[0], len(self.columns)

    def pieces(self) -> Iterator[Array]:
        return self.whole.pieces(self.columns)


class _QuantizedRows(QuantizedMatrix):
    def __init__(self, whole: QuantizedMatrix, rows: range) -> None:
        self.like(whole, (len(rows), *whole.shape[1:]))
        self.period, self._skipped = 1, rows.start % whole.period
        start = rows.start - self._skipped
        end = min(rows.stop + -rows.stop % whole.period, whole.shape[0])
        self._around = whole.rows(start, end - start)

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        first = self._skipped + self.first_row  # Counted from the start of the next piece.
        for piece in self._around.quantized_pieces():
            own = piece.picked(slice(max(first, 0), max(first + self.shape[0], 0)))
            first -= len(piece.codes)
            if len(own.codes):
                yield own


class AlternateRows(QuantizedMatrix):
    """The even rows of a matrix, or the odd ones."""

    def __init__(self, whole: QuantizedMatrix, first: int) -> None:
        self.like(whole, (whole.shape[0] // 2, *whole.shape[1:]))
        self._whole, self._first = whole, first

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        first = self._first  # Counted from the start of the next piece.
        for piece in self._whole.rows(2 * self.first_row, 2 * self.shape[0]).quantized_pieces():
            if first < len(piece.codes):
                yield piece.picked(np.arange(first, len(piece.codes), 2, dtype=np.int32))
            first = (first - len(piece.codes)) % 2


class _QuantizedColumns(QuantizedMatrix):
    """The codes and scales are those of the whole matrix: nothing is quantized again."""

    def __init__(self, whole: QuantizedMatrix, columns: range) -> None:
        self.like(whole, (whole.shape[0], len(columns)))
        self._whole, self._kept, scheme = whole, np.array(columns, np.int32), whole.scheme
        if scheme.straddles:
            return
        order, grain = scheme.input_order, columns.start
        if (
            order is not None
            or math.gcd(scheme.block, grain) < MIN_GROUP < scheme.block < whole.depth
        ):
            inputs = np.arange(whole.depth) if order is None else order
            own = np.flatnonzero((columns.start <= inputs) & (inputs < columns.stop))
            self._kept, is_padding = in_whole_groups(own, own // scheme.block, MIN_GROUP)
            order = np.where(is_padding, -1, inputs[self._kept] - columns.start).astype(np.int32)
            grain = MIN_GROUP

        def cut(factor: Factor) -> Factor:
            is_whole = factor.span >= whole.depth
            return factor._replace(
                span=len(self._kept) if is_whole else math.gcd(factor.span, grain)
            )

        self.scheme = scheme._replace(
            scales=tuple(map(cut, scheme.scales)),
            minima=tuple(map(cut, scheme.minima)),
            order=None if order is None else order.tobytes(),
            grid=None,  # The columns are cut from its 4-bit codes.
        )

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        whole, kept = self._whole.rows(self.first_row, self.shape[0]), self._kept
        for rows in whole.quantized_pieces():
            codes = rows.packing.unpack(rows.codes, whole.depth).take(kept, axis=1)
            if rows.splits is not None:
                yield self._straddling(codes, rows.factors[0], rows.splits)
                continue
            factors = zip(rows.factors, whole.scheme.factors, self.scheme.factors, strict=True)
            own = (each.take(kept[:: new.span] // old.span, axis=1) for each, old, new in factors)
            yield QuantizedRows(codes, tuple(own))

    def _straddling(self, codes: Array, scales: Array, splits: Indices) -> QuantizedRows:
        block, count = self.scheme.block, self.scheme.numbers(self.scheme.scales[0], self.shape[1])
        first, skipped = np.divmod(self._kept[0] + block - splits, block)
        blocks = np.minimum(first[:, None] + np.arange(count), scales.shape[1] - 1)
        own = np.take_along_axis(scales, blocks, axis=1)
        return QuantizedRows(codes, (own,), splits=(block - skipped).astype(np.int32))


def in_whole_groups(columns: Array, groups: Array, size: int) -> tuple[Indices, Array]:
    """Pads each group of columns to a multiple of `size` with its last, and marks the padding.

    `groups` has the group of each column, and is sorted.
    """
    _, starts, counts = np.unique(groups, return_index=True, return_counts=True)
    repeats = np.ones(len(columns), np.intp)
    repeats[starts + counts - 1] += -counts % size
    padded = columns.repeat(repeats).astype(np.int32)
    return padded, np.diff(padded, prepend=-1) == 0
