"""Weights on the GPU, and their products."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from foveal.backends.backend import Part, StoredMatrix, scheme_of
from foveal.backends.bit_packing import QUAD, fields_of
from foveal.backends.cuda.gpu import Gpu
from foveal.backends.cuda.kernels.lookup import lookup_ptx
from foveal.backends.cuda.kernels.packed import (
    PLANES,
    RUN,
    STEP,
    Arrays,
    Format,
    Packed,
    aligned,
    aligned_size,
    decoded,
    plane,
)
from foveal.backends.cuda.kernels.quantized import Tile, quantized_product
from foveal.backends.grid import Grid
from foveal.backends.quantized import Factor, QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.errors import ModelError
from foveal.utils.arrays import Array

# With more rows it pays to decode a matrix once, for cuBLAS. A head is too large to hold twice.
FEW_ROWS = 128
MOST_DECODED = 1 << 28
# No kernel reads these on every GPU, so they are held in a 16-bit type that has all their values.
WIDENED = {"F8_E4M3": torch.float16, "F8_E8M0": torch.bfloat16, "ODD4": torch.float16}


@dataclass(frozen=True)
class Plain:
    values: Tensor  # Zeros pad both axes, since cuBLAS is slow on rows that are not aligned.
    outputs: int
    inputs: int

    def __len__(self) -> int:
        return self.outputs

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.values[:, : self.inputs][rows]


Held: TypeAlias = Plain | Packed


def load_parts(
    gpu: Gpu, parts: Sequence[Part], dtype: torch.dtype, rounds_inputs: bool
) -> list[Held]:
    """Loads a layer's parts. Adjacent parts of one format are fused, and so take one GEMM."""
    return [
        _load_packed(gpu, cast(list[QuantizedMatrix], [*run]), dtype, rounds_inputs)
        if scheme
        else _load_plain(gpu, cast(list[StoredMatrix], [*run]), dtype)
        for scheme, run in groupby(parts, scheme_of)
    ]


def product(gpu: Gpu, x: Tensor, parts: Iterable[Held], rows: int) -> Tensor:
    """Returns each part's float32 product, side by side, by the kernels that suit `rows` rows."""
    each = [_product(gpu, x, part, rows)[:, : len(part)] for part in parts]
    return each[0] if len(each) == 1 else torch.cat(each, dim=1)


def _product(gpu: Gpu, x: Tensor, part: Held, rows: int) -> Tensor:
    if isinstance(part, Plain):
        return _cublas(aligned(x), part.values)
    may_decode = len(part) * part.format.depth <= MOST_DECODED and not part.format.rounds_inputs
    if rows > FEW_ROWS and may_decode:
        return _cublas(part.inputs(x), decoded(part)[: aligned_size(len(part))])
    return quantized_product(x, part, Tile.of(part, rows), gpu.programs)


def _cublas(x: Tensor, weight: Tensor) -> Tensor:
    if x.dtype == torch.float32:
        return x @ weight.T
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def _load_plain(gpu: Gpu, parts: Sequence[StoredMatrix], dtype: torch.dtype) -> Plain:
    outputs, inputs = sum(part.shape[0] for part in parts), math.prod(parts[0].shape[1:])
    shape = aligned_size(outputs), aligned_size(inputs)
    matrix, row = torch.zeros(shape, dtype=dtype, device=gpu.device), 0
    for part in parts:
        for piece in part.pieces():
            matrix[row : row + len(piece), :inputs] = gpu.upload_floats(piece)
            row += len(piece)
    return Plain(matrix, outputs, inputs)


def _load_packed(
    gpu: Gpu, parts: list[QuantizedMatrix], dtype: torch.dtype, rounds_inputs: bool
) -> Packed:
    """The parts have one scheme. Their bytes go up as stored, and the GPU lays them out."""
    scheme, depth = parts[0].scheme, parts[0].depth
    if rounds_inputs and not (scheme.is_fp8 and _is_shared_by(STEP.value, scheme, depth)):
        raise ModelError(
            "on a GPU, quantize_activations is for FP8 weights with a scale for each row or each "
            f"{STEP.value} inputs, and {parts[0].name} is not such. Leave it out, or use the CPU"
        )
    pieces = [_laid_out(gpu, scheme, rows, depth) for p in parts for rows in p.quantized_pieces()]
    is_wide, order = dtype == torch.float32, scheme.input_order
    scales, minima = ([*(f.span for f in each), 0, 0] for each in (scheme.scales, scheme.minima))
    format_ = Format(
        depth,
        *PLANES[scheme.bits],
        zero=scheme.zero,
        is_fp8=scheme.is_fp8,
        lookup=lookup_ptx(scheme.values.tolist(), dtype)
        if scheme.bits == 4 and not is_wide
        else None,
        span=scales[0],
        coarse_span=scales[1],
        coarse_minimum_span=minima[1],
        has_zero_points=scheme.has_zero_points,
        is_even=_is_shared_by(RUN.value, scheme, depth)
        and (scheme.has_zero_points or not scheme.minima),
        rounds_inputs=rounds_inputs,
    )
    table = gpu.upload(scheme.values) if scheme.table and is_wide else None
    return Packed(
        stacked(pieces), format_, dtype, table, None if order is None else gpu.upload(order)
    )


def stacked(pieces: list[Arrays]) -> Arrays:
    columns = zip(*pieces, strict=True)
    return Arrays._make(None if column[0] is None else torch.cat(column) for column in columns)


def _is_shared_by(inputs: int, scheme: QuantScheme, depth: int) -> bool:
    """Whether each so many inputs of a row have one scale."""
    spans = [factor.span for factor in scheme.factors]
    return not scheme.straddles and all(span % inputs == 0 or span >= depth for span in spans)


def _laid_out(gpu: Gpu, scheme: QuantScheme, rows: QuantizedRows, depth: int) -> Arrays:
    def held(factor: Factor, numbers: Array) -> Tensor:
        numbers = numbers[:, : -(-depth // factor.span) + scheme.straddles]
        if factor.type in WIDENED:
            return gpu.upload(factor.values(numbers)).to(WIDENED[factor.type])
        return gpu.upload_floats(numbers)

    codes, (low, high) = _unpacked(gpu, rows, depth), PLANES[scheme.bits]
    factors = [held(*each) for each in zip(scheme.factors, rows.factors, strict=True)]
    scales, minima = factors[: len(scheme.scales)], factors[len(scheme.scales) :]
    return Arrays(
        plane(codes, low),
        plane(codes >> low, high) if high else None,
        splits=gpu.upload(rows.splits) if scheme.straddles and rows.splits is not None else None,
        **dict(zip(("scales", "coarse_scales"), scales, strict=False)),
        **dict(zip(("minima", "coarse_minima"), minima, strict=False)),
    )


def _unpacked(gpu: Gpu, rows: QuantizedRows, depth: int) -> Tensor:
    """Does what `BitPacking.unpack` does, which would take the host most of a minute for a 7B."""
    if isinstance(rows.packing, Grid):
        return gpu.upload(rows.packing.unpack(rows.codes, depth))
    data = gpu.upload(rows.codes).int()
    pairs = data | data.roll(-1, dims=1) << 8  # A field may reach into the next byte.
    codes, filled = data.new_full((len(data), depth), rows.packing.flip), 0
    for starts, stride, width in fields_of(rows.packing, depth):
        bits = gpu.upload((starts[:, None] + np.arange(QUAD) * stride).ravel()[:depth])
        codes ^= (pairs[:, bits >> 3] >> (bits & 7).int() & (1 << width) - 1) << filled
        filled += width
    return codes.byte()
