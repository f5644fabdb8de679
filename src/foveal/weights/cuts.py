"""Some rows or columns of a checkpoint's matrix. A weight has the same value in any cut."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from foveal.backends.ops import Part
from foveal.backends.quantized import MIN_BLOCK, QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.utils.arrays import Array
from foveal.weights.mistral import Plain
from foveal.weights.safetensors_file import StoredTensor

# Each can give its `rows` from one multiple of its `period` to another, or to its end.
Whole: TypeAlias = Plain | QuantizedMatrix


def cut_rows(whole: Whole, rows: range) -> Part:
    if len(rows) == whole.shape[0]:
        return whole
    if isinstance(whole, QuantizedMatrix):
        return _QuantizedCut(whole, rows, range(whole.shape[1]))
    return whole.rows(rows.start, len(rows))  # Reordered heads are only ever cut between heads.


def cut_columns(whole: StoredTensor | QuantizedMatrix, columns: range) -> Part:
    if isinstance(whole, QuantizedMatrix):
        return _QuantizedCut(whole, range(whole.shape[0]), columns)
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


class _QuantizedCut(QuantizedMatrix):
    """The codes and scales are those of the whole matrix: nothing is quantized again."""

    def __init__(self, whole: QuantizedMatrix, rows: range, columns: range) -> None:
        self.shape, self.scheme = (len(rows), len(columns)), _cut_scheme(whole.scheme, columns)
        self._skipped, self._columns = rows.start % whole.period, columns
        start = rows.start - self._skipped
        end = min(rows.stop + -rows.stop % whole.period, whole.shape[0])
        self._around = whole.rows(start, end - start)

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        first = self._skipped + self.first_row  # Counted from the start of the next piece.
        for piece in self._around.quantized_pieces():
            rows = slice(max(first, 0), max(first + self.shape[0], 0))
            first -= len(piece.codes)
            if len(piece.codes[rows]):
                yield self._in_columns(piece.codes[rows], piece.scales[rows], piece.splits[rows])

    def _in_columns(self, codes: Array, scales: Array, splits: Array) -> QuantizedRows:
        (_, block, straddles, *_), columns = self._around.scheme, self._columns
        # Where each row's cut starts, counted from the start of the row's first block.
        starts = columns.start + (block - splits) * straddles
        offsets = np.arange(self.scheme.blocks(len(columns))) * self.scheme.block
        blocks = np.minimum((starts[:, None] + offsets) // block, scales.shape[1] - 1)
        return QuantizedRows(
            codes[:, columns.start : columns.stop],
            np.take_along_axis(scales, blocks, axis=1),
            (block - starts % block).astype(np.int32),
        )


def _cut_scheme(whole: QuantScheme, columns: range) -> QuantScheme:
    if whole.table is None:  # One scale a row.
        return whole._replace(block=len(columns))
    common = math.gcd(whole.block, columns.start, columns.stop)
    if whole.straddles or common < min(whole.block, MIN_BLOCK):
        return whole._replace(straddles=True)
    return whole._replace(block=common)
