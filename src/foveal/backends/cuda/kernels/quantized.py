"""GEMM with 4-bit and 8-bit weights, which are dequantized in registers.

As on the CPU, code times input is summed in float32 over a run of inputs, and the sum is then
scaled. Only where a run has several scales is each weight scaled first.
"""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels.rowwise import strided
from foveal.backends.quantized import QuantScheme
from foveal.utils.arrays import Array

# A run is the inputs that one `tl.dot` sums over. A byte holds the 4-bit codes of inputs i and i +
# RUN, so its nibbles unpack to two runs in order, each within one usual block of 64 weights.
RUN = tl.constexpr(64)
OUTPUTS_AT_ONCE = 64
MIN_STEPS = 2  # A split-K program takes at least this many steps, of two runs each.


@dataclass(frozen=True)
class Packed:
    codes: Tensor  # [output, byte], as `pack` lays them out.
    scales: Tensor  # [output, block]
    splits: Tensor | None  # Set if blocks straddle rows: see `QuantizedRows`.
    table: Tensor | None  # The values of 4-bit codes, when computing in float32.
    lookup: str | None  # The same as PTX, for 16-bit types. 8-bit codes have neither.
    block: int
    values: Tensor  # The value of each code, as it is packed.
    inputs: int

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Tensor) -> Tensor:
        """Decodes rows of an embedding table."""
        codes = self.codes[rows].int()
        if len(self.values) == 16:
            runs = codes.reshape(len(codes), -1, RUN.value)
            codes = torch.cat([runs & 15, runs >> 4], dim=2).flatten(1)
        skipped = 0 if self.splits is None else self.block - self.splits[rows, None]
        blocks = (torch.arange(self.inputs, device=codes.device) + skipped) // self.block
        scales = self.scales[rows].gather(1, blocks.expand(len(codes), -1))
        return self.values[codes[:, : self.inputs]] * scales


def can_pack(scheme: QuantScheme) -> bool:
    return scheme.bits in (4, 8) and not (scheme.minima or scheme.order or scheme.is_fp8)


def pack(codes: Array, scheme: QuantScheme) -> Array:
    """Lays out codes, given one per byte, for the kernel. Rows are padded to pairs of runs."""
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (2 * RUN.value))))
    if scheme.bits == 8:
        return np.asarray(padded ^ 128).view(np.int8)
    runs = padded.reshape(len(codes), -1, 2, RUN.value)
    return np.asarray(runs[:, :, 0] | runs[:, :, 1] << 4).reshape(len(codes), -1)


def quantized_product(x: Tensor, weight: Packed, programs: int) -> Tensor:
    """`programs` fill the GPU. With fewer tiles than that, the sum is split too (split-K)."""
    (count, inputs), outputs = x.shape, len(weight.codes)
    rows = 16 if count <= 32 or x.itemsize == 4 else 64
    tiles = triton.cdiv(count, rows), triton.cdiv(outputs, OUTPUTS_AT_ONCE)
    steps = triton.cdiv(inputs, 2 * RUN.value)
    share = max(MIN_STEPS, triton.cdiv(steps, triton.cdiv(programs, tiles[0] * tiles[1])))
    is_even = weight.splits is None and (weight.block % RUN.value == 0 or weight.block >= inputs)
    parts = x.new_empty(triton.cdiv(steps, share), count, outputs, dtype=torch.float32)
    _quantized_product[(*tiles, len(parts))](
        *strided(x),
        *strided(weight.codes),
        weight.scales,
        weight.splits,
        weight.table,
        parts,
        count,
        share,
        LOOKUP=weight.lookup,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK=weight.block,
        BLOCKS=weight.scales.shape[1],
        EVEN=is_even,
        ROWS=rows,
        COLUMNS=OUTPUTS_AT_ONCE,
        # More pipeline stages would route each table or scale load through shared memory.
        num_stages=3 if weight.table is None and is_even else 1,
        enable_fp_fusion=True,
    )
    return parts[0] if len(parts) == 1 else parts.sum(dim=0)


@triton.jit(do_not_specialize=["count", "share"])
def _quantized_product(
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
    LOOKUP: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The weights are the left operand, the one that tensor cores take from registers."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    output = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    own = tl.minimum(output, OUTPUTS - 1).to(tl.int64)  # Spare lanes reread the last output.
    lane = tl.arange(0, RUN)
    codes += own * codes_stride + lane[None, :]
    scales += own * BLOCKS
    skipped = 0
    if splits is not None:
        skipped = BLOCK - tl.load(splits + own)
    x += row * x_stride

    sums = tl.full([COLUMNS, ROWS], 0, tl.float32)
    first = tl.program_id(2) * share
    for step in range(first, tl.minimum(first + share, (INPUTS - 1) // (2 * RUN) + 1)):
        if LOOKUP is not None:
            low, high = tl.inline_asm_elementwise(
                LOOKUP,
                "=r,=r,=r,=r,r",
                [tl.load(codes + step * RUN)],
                (x.dtype.element_ty, x.dtype.element_ty),
                True,
                4,
            )
        elif table is not None:
            pairs = tl.load(codes + step * RUN).to(tl.int32)
            low, high = tl.load(table + (pairs & 15)), tl.load(table + (pairs >> 4))
        else:
            low = tl.load(codes + 2 * step * RUN).to(tl.float32)
            high = tl.load(codes + (2 * step + 1) * RUN).to(tl.float32)
        start = 2 * step * RUN
        sums = _add_run(sums, x, row < count, low, scales, skipped, start, INPUTS, BLOCK, EVEN)
        sums = _add_run(
            sums, x, row < count, high, scales, skipped, start + RUN, INPUTS, BLOCK, EVEN
        )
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
    EVEN: tl.constexpr,
) -> tl.tensor:
    index = start + tl.arange(0, RUN)
    inputs = tl.load(x + index[:, None], live & (index < INPUTS)[:, None], 0.0)
    if EVEN:
        scale = tl.load(scales + tl.minimum(start, INPUTS - 1) // BLOCK)
        sums += scale * tl.dot(values.to(inputs.dtype), inputs, input_precision="ieee")
    else:
        scale = tl.load(scales + (tl.minimum(index, INPUTS - 1)[None, :] + skipped) // BLOCK)
        sums = tl.dot((values * scale).to(inputs.dtype), inputs, sums, input_precision="ieee")
    return sums
