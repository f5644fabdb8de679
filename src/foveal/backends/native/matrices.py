"""Packs weight matrices for the kernels: csrc/formats/ describes each layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import TypeAlias, cast

import numpy as np

from foveal.backends.backend import Part, Rounding, StoredMatrix, scheme_of
from foveal.backends.bit_packing import fields_of
from foveal.backends.grid import Grid
from foveal.backends.native import _kernels, memory
from foveal.backends.quantized import Factor, QuantizedMatrix, QuantScheme
from foveal.utils.arrays import Array, Floats, round_to_bfloat16

PANEL = _kernels.PANEL

Packed: TypeAlias = Array | _kernels.Quantized | _kernels.Int16 | _kernels.Int8

# A stack of parts fills every panel. A gate and its up part each fill every other one.
Stacks = Sequence[Sequence[Part]]


@dataclass(frozen=True, slots=True)
class Segment:
    """Neighbouring parts in one format, which one kernel multiplies."""

    weights: Packed
    bias: Floats | None  # Its values are in the order of the panels.
    outputs: int
    gated: bool


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    segments: tuple[Segment, ...]  # If it is gated and has two, they are the gate and the up part.
    inputs: int
    outputs: int
    gated: bool
    adapters: _kernels.Adapters | None = None


@dataclass(frozen=True, slots=True)
class Experts:
    ups: _kernels.ExpertList
    downs: _kernels.ExpertList
    scales: Floats
    inner: int

    @classmethod
    def of(cls, ups: Sequence[Matrix], downs: Sequence[Matrix], scales: Floats) -> "Experts":
        def listed(matrices: Sequence[Matrix]) -> _kernels.ExpertList:
            entries = [(own.weights, own.bias) for (own,) in (m.segments for m in matrices)]
            first = matrices[0]
            panels = -(-first.outputs // PANEL) * (1 + first.gated)
            return _kernels.ExpertList(entries, first.inputs, panels)

        return cls(listed(ups), listed(downs), scales, downs[0].inputs)


class Packer:
    def __init__(self, device: _kernels.Device, dtype: type[np.generic]) -> None:
        self._device, self._dtype, self._slabs = device, dtype, memory.Slabs()

    def pack(
        self, parts: Sequence[Part], bias: Floats | None, gated: bool, rounding: Rounding
    ) -> Matrix:
        inputs, segments, start = math.prod(parts[0].shape[1:]), [], 0
        for scheme, run in groupby(parts, scheme_of):
            alike = list(run)
            stacks = [[part] for part in alike] if gated else [alike]
            outputs = sum(part.shape[0] for part in stacks[0])
            panels = -(-outputs // PANEL) * len(stacks)
            if scheme:
                is_int16 = (
                    rounding == "int16" and not scheme.input_block and scheme.is_regular(inputs)
                )
                codes = self._quantized(stacks, panels, inputs, scheme, is_int16)
                weights: Packed = self._in_int16(codes, inputs) if is_int16 else codes
            else:
                weights = self._plain(stacks, panels, inputs, rounding)
            end = start + outputs * len(stacks)
            own_bias = None if bias is None else _in_panels(bias[start:end].reshape(-1, outputs))
            segments.append(Segment(weights, own_bias, outputs, gated=len(stacks) == 2))
            start = end
        return Matrix(tuple(segments), inputs, start // 2 if gated else start, gated)

    def pack_alone(self, values: Floats) -> Array:
        """Packs a small matrix outside the slabs, so that it can be freed."""
        outputs, inputs = values.shape
        shape = -(-outputs // PANEL), (inputs + inputs % 2) * PANEL
        spare = np.zeros(memory.size_of(shape, self._dtype) + 64, np.uint8)
        packed = memory.view(spare[-spare.ctypes.data % 64 :], shape, self._dtype)
        self._device.pack(packed, np.ascontiguousarray(values), (0, 0, 1))
        return packed

    def screen(self, matrix: Matrix) -> _kernels.Screened | None:
        """Makes an 8-bit copy of a plain bf16 matrix. Returns None if it cannot have one."""
        panels, depth = matrix.segments[0].weights, matrix.inputs
        is_plain = (
            len(matrix.segments) == 1 and matrix.segments[0].bias is None and not matrix.gated
        )
        if not (is_plain and isinstance(panels, np.ndarray) and panels.dtype == np.uint16):
            return None
        if depth % _kernels.Screened.GRAIN:
            return None
        scales, bounds = self._slabs.take((2, len(panels) * PANEL), np.float32)
        codes = self._slabs.take((panels.size,), np.uint8)
        screened = _kernels.Screened(panels, depth, codes, scales, bounds)
        self._device.make_screen(screened)
        return screened

    def _plain(self, stacks: Stacks, panels: int, inputs: int, rounding: Rounding) -> Packed:
        shape, device = (panels, (inputs + inputs % 2) * PANEL), self._device
        if rounding == "int8":  # The exact values are needed only for a moment.
            exact = memory.reserve(memory.size_of(shape, np.float32))
            packed = memory.view(exact, shape, np.float32)
        else:
            packed = self._slabs.take(shape, self._dtype)
        for first_panel, stack in enumerate(stacks):
            output = 0
            for piece in (piece for part in stack for piece in cast(StoredMatrix, part).pieces()):
                device.pack(packed, piece, (output, first_panel, len(stacks)))
                output += len(piece)
        if rounding == "int16":
            return self._in_int16(packed, inputs)
        return self._in_int8(packed, inputs) if rounding else packed

    def _in_int16(self, weights: Array | _kernels.Quantized, inputs: int) -> _kernels.Int16:
        scales = self._slabs.take((self._device.int16_scales(weights, inputs),), np.float32)
        return self._device.round_to_int16(weights, inputs, scales)

    def _in_int8(self, exact: Array, inputs: int) -> _kernels.Int8:
        outputs, depth = len(exact) * PANEL, inputs + -inputs % _kernels.Int8.GRAIN
        codes = self._slabs.take((outputs * depth,), np.uint8)
        scales, factors = (self._slabs.take((n,), np.float32) for n in (outputs, depth))
        weights = self._device.round_to_int8(exact, inputs, codes, scales, factors)
        if not (np.isfinite(scales).all() and np.isfinite(factors).all()):
            raise FloatingPointError
        return weights

    def _quantized(
        self, stacks: Stacks, panels: int, inputs: int, scheme: QuantScheme, is_int16: bool
    ) -> _kernels.Quantized:
        depth = scheme.depth(inputs)
        padded = depth + -depth % _kernels.RUN_STEPS
        factors = [self._factors(f, scheme.numbers(f, inputs), panels) for f in scheme.factors]
        scales, minima = scheme.scales_and_minima(factors)
        splits = self._slabs.take((panels * PANEL,), np.int32) if scheme.straddles else None
        table, step = scheme.values if scheme.table else None, scheme.table_step
        grid, is_integer = scheme.grid, scheme.grid or scheme.input_block or is_int16
        if scheme.table and self._dtype is np.uint16 and not is_integer:
            table, step = _table_in_bf16(scheme.table)
        codes = self._slabs.take((panels * PANEL * scheme.code_bytes(padded),), np.uint8)
        quantized = _kernels.Quantized(
            codes,
            scheme.bits,
            scheme.zero,
            table,
            step,
            scheme.is_fp8,
            scales,
            minima,
            splits,
            scheme.input_order,
            inputs,
            scheme.input_block,
            self._dtype is np.uint16,
            (_entries(grid), grid.steps, grid.high_bits) if grid else None,
        )
        for first_panel, stack in enumerate(stacks):
            output = 0
            for rows in (
                rows for part in stack for rows in cast(QuantizedMatrix, part).quantized_pieces()
            ):
                position, packing = (output, first_panel, len(stacks)), rows.packing
                if isinstance(packing, Grid):  # Its words lie in a panel as 32-bit scales do.
                    words = rows.codes.view(np.float32)
                    as_words = _kernels.Factors(
                        codes, _kernels.Number.F32, 1, words.shape[1], panels
                    )
                    self._device.pack_factors(as_words, words, position)
                else:
                    fields = fields_of(packing, depth)
                    self._device.pack_codes(quantized, rows.codes, fields, packing.flip, position)
                for held, numbers in zip(factors, rows.factors, strict=True):
                    self._device.pack_factors(held, numbers, position)
                if splits is not None:
                    panel, lane = np.divmod(np.arange(output, output + len(rows.codes)), PANEL)
                    splits[(first_panel + panel * len(stacks)) * PANEL + lane] = rows.splits
                output += len(rows.codes)
        return quantized

    def _factors(self, factor: Factor, count: int, panels: int) -> _kernels.Factors:
        held = self._slabs.take((panels * PANEL * factor.nbytes(count),), np.uint8)
        return _kernels.Factors(held, _kernels.Number[factor.type], factor.span, count, panels)


@cache
def _table_in_bf16(table: tuple[float, ...]) -> tuple[Floats, float]:
    """Returns the multiple of a table that bf16 holds best, and the step that scales it back.

    Every weight takes its rounding error from these few values, so their mean error does not cancel
    along a row. It is weighed as in a row of 256.
    """
    held = round_to_bfloat16(np.outer(1 + np.arange(4096) / 4096, table))
    steps = (held * table).sum(axis=1) / (held * held).sum(axis=1)
    errors = held * steps[:, None] - table
    best = np.argmin((errors**2).mean(axis=1) + 256 * errors.mean(axis=1) ** 2)
    return held[best].astype(np.float32), float(steps[best])


@cache
def _entries(grid: Grid) -> Array:
    """The levels as csrc/formats/quantized_matrix.h lays them out, aligned for vector loads."""
    quad, j = np.divmod(np.arange(grid.steps), 4)
    entries = memory.view(memory.reserve(2 * len(grid.levels)), (len(grid.levels),), np.uint16)
    entries[:] = (grid.levels << 4 * quad + 8 * (j % 2) + 16 // grid.steps * (j // 2)).sum(axis=1)
    return entries


def _in_panels(bias: Floats) -> Floats:
    """Reorders a bias from [stack, output] into the order of the panels."""
    padded = np.pad(bias, ((0, 0), (0, -bias.shape[1] % PANEL)))
    return padded.reshape(len(bias), -1, PANEL).swapaxes(0, 1).ravel()
