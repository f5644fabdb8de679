"""Prepares a quantized matrix for products in integers, whose inputs are rounded to 8 bits."""

import copy
from collections.abc import Iterator

import numpy as np

from foveal.backends.quantized import MIN_GROUP, Factor, QuantizedMatrix, QuantizedRows
from foveal.utils.arrays import E4M3

NARROW_BLOCK, WIDE_BLOCK = 32, 128  # The inputs that share a scale.


def with_rounded_inputs(matrix: QuantizedMatrix) -> QuantizedMatrix:
    """A matrix that no integer kernel takes is returned as it is, and gets exact inputs."""
    scheme, is_one_group = matrix.scheme, matrix.scheme.block >= matrix.depth
    is_irregular = scheme.straddles or (scheme.block % MIN_GROUP and not is_one_group)
    if scheme.input_block or is_irregular or (scheme.minima and scheme.bits > 5):
        return matrix
    if scheme.is_fp8:
        return _Fp8AsBytes(matrix)
    is_wide = scheme.bits == 8 and (is_one_group or scheme.block >= WIDE_BLOCK)
    rounded = copy.copy(matrix)
    # Weights in groups of 16 are scaled that often anyway, so their inputs may be too.
    narrow = MIN_GROUP if scheme.block == MIN_GROUP else NARROW_BLOCK
    rounded.scheme = scheme._replace(input_block=WIDE_BLOCK if is_wide else narrow)
    if scheme.table:
        table = np.array(scheme.table)
        exact = (step for step in (1.0, 0.5) if not (table % step).any() and table.max() > 1)
        step = next(exact, float(np.float32(abs(table).max() / 127)))
        steps = (np.rint(table / step) * step).tolist()
        rounded.scheme = rounded.scheme._replace(table=tuple(steps), table_step=step)
    return rounded


class _Fp8AsBytes(QuantizedMatrix):
    """Takes each group's largest weight to 127. That errs far less than FP8 itself did."""

    def __init__(self, source: QuantizedMatrix) -> None:
        self.like(source)
        self._source, block = source, source.scheme.block
        group = WIDE_BLOCK if block >= source.depth else np.gcd(block, WIDE_BLOCK).item()
        scales = Factor("F8_E4M3", group), Factor("F32", max(block, group))
        self.scheme = source.scheme._replace(scales=scales, is_fp8=False, input_block=WIDE_BLOCK)
        with np.errstate(divide="ignore", invalid="ignore"):  # No weight meets those entries.
            self._codes = (np.rint(127 * E4M3 / E4M3[:128, None]) + 128).astype(np.uint8).ravel()

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        source, group = self._source.rows(self.first_row, self.shape[0]), self.scheme.block
        for rows in source.quantized_pieces():
            padded = np.pad(rows.codes[:, : self.depth], ((0, 0), (0, -self.depth % group)))
            groups = padded.reshape(len(padded), -1, group)
            peaks = (groups & 127).max(axis=2, initial=1)  # Larger sizes have larger codes.
            codes = self._codes.take(groups | peaks[..., None].astype(np.uint16) << 8)
            scales = source.scheme.scales[0].values(rows.factors[0]) / np.float32(127)
            yield QuantizedRows(codes.reshape(len(codes), -1), (peaks, scales))
