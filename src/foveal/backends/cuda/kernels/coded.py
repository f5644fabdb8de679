"""Products with 4-bit and 8-bit weights, which are decoded in registers."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.arrays import Array
from foveal.backends.coded import Coding
from foveal.backends.cuda.kernels.rowwise import strided

# The inputs of one product of tiles. A byte holds the 4-bit codes of inputs i and i + RUN, so both
# halves come out in order, and each lies within one block of the usual 64.
RUN = tl.constexpr(64)
OUTPUTS_AT_ONCE = 64
MIN_STEPS = 2  # Of two runs each, for a program that has only a part of the inputs.


class Packed(NamedTuple):
    codes: Tensor  # [output, byte], as `pack` lays them out.
    scales: Tensor  # [output, block]
    splits: Tensor | None  # If blocks straddle rows: see `CodedRows`.
    table: Tensor | None  # None for signed bytes.
    block: int


def pack(codes: Array, coding: Coding) -> Array:
    """From one code a byte. Rows are padded to whole pairs of runs."""
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (2 * RUN.value))))
    if coding.table is None:
        return padded.view(np.int8)
    runs = padded.reshape(len(codes), -1, 2, RUN.value)
    return np.asarray(runs[:, :, 0] | runs[:, :, 1] << 4).reshape(len(codes), -1)


def coded_product(x: Tensor, weight: Packed, programs: int) -> Tensor:
    """With fewer tiles than `programs`, which would fill the GPU, the inputs are split too."""
    (count, inputs), outputs = x.shape, len(weight.codes)
    rows = 16 if count <= 32 or x.itemsize == 4 else 64 if count <= 256 else 128
    tiles = triton.cdiv(count, rows), triton.cdiv(outputs, OUTPUTS_AT_ONCE)
    steps = triton.cdiv(inputs, 2 * RUN.value)
    share = max(MIN_STEPS, triton.cdiv(steps, triton.cdiv(programs, tiles[0] * tiles[1])))
    parts = x.new_empty(triton.cdiv(steps, share), count, outputs, dtype=torch.float32)
    _coded_product[(*tiles, len(parts))](
        *strided(x),
        *strided(weight.codes),
        weight.scales,
        weight.splits,
        weight.table,
        parts,
        count,
        share,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK=weight.block,
        BLOCKS=weight.scales.shape[1],
        ROWS=rows,
        COLUMNS=OUTPUTS_AT_ONCE,
        num_stages=2,
    )
    return parts[0] if len(parts) == 1 else parts.sum(dim=0)


@triton.jit(do_not_specialize=["count", "share"])
def _coded_product(
    x: tl.tensor,
    x_stride: tl.tensor,
    codes: tl.tensor,
    codes_stride: tl.tensor,
    scales: tl.tensor,
    splits: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    share: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The weights are the left operand, the one that tensor cores take from registers."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    output = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    own = tl.minimum(output, OUTPUTS - 1).to(tl.int64)  # Spare lanes repeat the last, unmasked.
    lane = tl.arange(0, RUN)
    codes += own * codes_stride + lane[None, :]
    scales += own * BLOCKS
    skipped = None
    if splits is not None:
        skipped = BLOCK - tl.load(splits + own)
    x += row * x_stride

    sums = tl.full([COLUMNS, ROWS], 0, tl.float32)
    first = tl.program_id(2) * share
    for step in range(first, tl.minimum(first + share, (INPUTS - 1) // (2 * RUN) + 1)):
        if table is not None:
            pairs = tl.load(codes + step * RUN).to(tl.int32)
            low, high = tl.load(table + (pairs & 15)), tl.load(table + (pairs >> 4))
        else:
            low = tl.load(codes + 2 * step * RUN).to(tl.float32)
            high = tl.load(codes + (2 * step + 1) * RUN).to(tl.float32)
        start = 2 * step * RUN
        sums = _add_run(sums, x, row < count, low, scales, skipped, start, INPUTS, BLOCK)
        sums = _add_run(sums, x, row < count, high, scales, skipped, start + RUN, INPUTS, BLOCK)
    place = (tl.program_id(2) * count + row) * OUTPUTS + output
    tl.store(parts + place, sums, (row < count) & (output < OUTPUTS))


@triton.jit
def _add_run(
    sums: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    skipped: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    index = start + tl.arange(0, RUN)
    inputs = tl.load(x + index[:, None], live & (index < INPUTS)[:, None], 0.0)
    if skipped is not None:
        block = (tl.minimum(index, INPUTS - 1)[None, :] + skipped) // BLOCK
    elif BLOCK // RUN * RUN == BLOCK or BLOCK >= INPUTS:  # One scale serves the whole run.
        block = tl.minimum(start, INPUTS - 1) // BLOCK
    else:
        block = tl.minimum(index, INPUTS - 1)[None, :] // BLOCK
    weights = (values * tl.load(scales + block)).to(inputs.dtype)
    return tl.dot(weights, inputs, sums, input_precision="ieee")
