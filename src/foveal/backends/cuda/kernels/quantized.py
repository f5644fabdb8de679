"""GEMM with packed weights, which are decoded in registers.

As on the CPU, code times input is summed in float32 over a run of inputs, and the sum is then
scaled. Only where a run has several scales, or a minimum, is each weight scaled first.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels import FUSED
from foveal.backends.cuda.kernels.packed import (
    RUN,
    STEP,
    Arrays,
    Packed,
    centred,
    read_step,
    scale_of,
    weights_of,
)

MIN_STEPS = 2  # A split-K program takes at least this many steps.
FP8_LARGEST = tl.constexpr(448.0)
ROUNDED_AT_ONCE = tl.constexpr(16)


class Tile(NamedTuple):
    rows: int
    columns: int
    stages: int

    @classmethod
    def of(cls, weight: Packed, rows: float) -> "Tile":
        """Suits a product of about so many rows."""
        span, is_wide = weight.format.span, weight.dtype == torch.float32
        # More pipeline stages would route each table or scale load through shared memory.
        gathers = weight.arrays.splits is not None or bool(span % 16 and span < weight.format.depth)
        stages = 1 if is_wide or gathers else 3
        if is_wide or rows <= 32:
            return cls(16, 64, stages)
        return cls(128, 128, stages) if weight.format.rounds_inputs else cls(64, 64, stages)

    @property
    def options(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.columns // 16}
        return sizes | {"num_stages": self.stages} | FUSED


def quantized_product(x: Tensor, weight: Packed, tile: Tile, programs: int) -> Tensor:
    """`programs` fill the GPU. With fewer tiles than that, the sum is split too (split-K)."""
    tiles = triton.cdiv(len(x), tile.rows), triton.cdiv(len(weight), tile.columns)
    steps = triton.cdiv(weight.format.depth, STEP.value)
    share = max(MIN_STEPS, triton.cdiv(steps, triton.cdiv(programs, tiles[0] * tiles[1])))
    parts = x.new_empty(triton.cdiv(steps, share), len(x), len(weight), dtype=torch.float32)
    _quantized_product[(*tiles, len(parts))](
        *prepared(x, weight),
        weight.arrays,
        weight.table,
        parts,
        len(x),
        share,
        F=weight.format,
        OUTPUTS=len(weight),
        **tile.options,
    )
    return parts[0] if len(parts) == 1 else parts.sum(dim=0)


def prepared(x: Tensor, weight: Packed) -> tuple[Tensor, Tensor | None]:
    """Returns the inputs as `multiply` reads them, and if they are FP8, each step's scale."""
    x = weight.inputs(x)
    if not weight.format.rounds_inputs:
        return x, None
    codes, steps = (
        torch.empty_like(x, dtype=torch.float8_e4m3fn),
        triton.cdiv(x.shape[1], STEP.value),
    )
    scales = x.new_empty(len(x), steps, dtype=torch.float32)
    _round_to_fp8[triton.cdiv(len(x), ROUNDED_AT_ONCE.value), steps](
        x, codes, scales, len(x), WIDTH=x.shape[1], **FUSED
    )
    return codes, scales


@triton.jit(do_not_specialize=["count", "share"])
def _quantized_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: Arrays,
    table: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    share: tl.tensor,
    F: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    output = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    own = tl.minimum(output, OUTPUTS - 1).to(tl.int64)  # Spare lanes reread the last output.
    sums = multiply(
        x, x_scales, row, row < count, w, table, own, tl.program_id(2) * share, share, F
    )
    place = (tl.program_id(2) * count + row) * OUTPUTS + output
    tl.store(parts + place, sums, (row < count) & (output < OUTPUTS))


@triton.jit
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    w: Arrays,
    table: tl.tensor,
    own: tl.tensor,
    first_step: tl.tensor,
    most_steps: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    """Returns [output, row], since tensor cores take only their left operand from registers."""
    width: tl.constexpr = (F.depth + 15) // 16 * 16
    steps: tl.constexpr = (F.depth + STEP - 1) // STEP
    x += row * width
    sums = tl.full([own.shape[0], row.shape[1]], 0, tl.float32)
    for step in range(first_step, tl.minimum(first_step + most_steps, steps)):
        start = step * STEP
        if x_scales is not None:
            index = start + tl.arange(0, STEP)
            codes = tl.load(w.codes + own * (steps * STEP) + index[None, :])
            inputs = tl.load(x + index[:, None], live & (index < width)[:, None], 0.0)
            scale = scale_of(w, own, start, F) * tl.load(x_scales + row * steps + step, live, 0.0)
            sums += scale * tl.dot(codes.to(inputs.dtype, bitcast=True), inputs)
        else:
            first, second = read_step(w, table, own, step, x, F)
            sums = _add_run(sums, x, live, first, w, own, start, width, F)
            sums = _add_run(sums, x, live, second, w, own, start + RUN, width, F)
    return sums


@triton.jit
def _add_run(
    sums: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    w: Arrays,
    own: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    index = start + tl.arange(0, RUN)[:, None]
    inputs = tl.load(x + index, live & (index < WIDTH), 0.0)
    if w.scales is None:
        sums = tl.dot(values, inputs, sums, input_precision="ieee")
    elif F.is_even:
        values = centred(values, w, own, start, F).to(inputs.dtype)
        sums += scale_of(w, own, start, F) * tl.dot(values, inputs, input_precision="ieee")
    else:
        weights = weights_of(values, w, own, start, F).to(inputs.dtype)
        sums = tl.dot(weights, inputs, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["count"])
def _round_to_fp8(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> None:
    row = (tl.program_id(0) * ROUNDED_AT_ONCE + tl.arange(0, ROUNDED_AT_ONCE)).to(tl.int64)
    index = tl.program_id(1) * STEP + tl.arange(0, STEP)[None, :]
    place, live = row[:, None] * WIDTH + index, (row < count)[:, None] & (index < WIDTH)
    values = tl.load(x + place, live, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / FP8_LARGEST
    tl.store(codes + place, (values / scale[:, None]).to(tl.float8e4nv), live)
    tl.store(scales + row * tl.num_programs(1) + tl.program_id(1), scale, row < count)
