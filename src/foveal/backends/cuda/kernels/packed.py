"""How a quantized matrix of any format lies on the GPU, and how a kernel decodes it.

A row is cut into runs of 64 codes, and a kernel takes a step of two runs at a time. A code's bits
are in one plane or two, each 1, 2, 4 or 8 bits wide. In a plane, 64 bytes hold as many runs as fit,
one above the other, so that a shift and a mask give a run in order.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from foveal.backends.cuda.kernels import FUSED

RUN = tl.constexpr(64)
STEP = tl.constexpr(2 * RUN.value)
PLANES = {1: (1, 0), 2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 7: (8, 0), 8: (8, 0)}
ALIGNMENT = 16  # Tensor cores and wide loads need rows of a multiple of this many values.
DECODED_AT_ONCE = tl.constexpr(32)


class Arrays(NamedTuple):
    """Each has a row for each output. Codes with no scales are a plain matrix's weights."""

    codes: Tensor
    high_bits: Tensor | None = None
    scales: Tensor | None = None
    coarse_scales: Tensor | None = None
    minima: Tensor | None = None
    coarse_minima: Tensor | None = None
    splits: Tensor | None = None  # See `QuantizedRows`.


@dataclass(frozen=True)
class Format:
    """What is compiled into a kernel. The names are those of `QuantScheme`."""

    depth: int
    low_width: int = 0  # The bits of each plane.
    high_width: int = 0
    zero: int = 0
    is_fp8: bool = False
    lookup: str | None = None  # PTX that decodes 4-bit codes to a 16-bit type.
    span: int = 0  # The inputs that share a scale and a minimum, and then their coarse factors.
    coarse_span: int = 0
    coarse_minimum_span: int = 0
    has_zero_points: bool = False
    is_even: bool = True  # Whether a run's weights are their values times one scale.
    rounds_inputs: bool = False  # To FP8, for its tensor cores.


@dataclass(frozen=True)
class Packed:
    arrays: Arrays
    format: Format
    dtype: torch.dtype
    table: Tensor | None = None  # The values of 4-bit codes, when computing in float32.
    order: Tensor | None = None  # The input of each column of codes. -1 is a zero.

    def __len__(self) -> int:
        return len(self.arrays.codes)

    def __getitem__(self, rows: Tensor) -> Tensor:
        """Decodes rows of an embedding table."""
        return decoded(self, rows)[: len(rows), : self.format.depth]

    def inputs(self, x: Tensor) -> Tensor:
        return aligned(x if self.order is None else functional.pad(x, (0, 1))[:, self.order])


def aligned_size(size: int) -> int:
    return size + -size % ALIGNMENT


def aligned(x: Tensor) -> Tensor:
    """Pads rows with zeros, if their width needs it."""
    padding = -x.shape[1] % ALIGNMENT
    return functional.pad(x, (0, padding)) if padding else x.contiguous()


def plane(bits: Tensor, width: int) -> Tensor:
    """Lays out the lowest `width` bits of each byte. Rows are padded to whole steps."""
    stacked = 8 // width
    bits = functional.pad(bits, (0, -bits.shape[1] % (max(2, stacked) * RUN.value)))
    runs = (bits & (1 << width) - 1).view(len(bits), -1, stacked, RUN.value)
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=bits.device)
    return (runs << shifts[:, None]).sum(dim=2, dtype=torch.uint8).flatten(1)


def decoded(weight: Packed, rows: Tensor | None = None) -> Tensor:
    """Returns some rows or all, padded on both axes with numbers that are finite."""
    count, depth = len(weight if rows is None else rows), weight.format.depth
    grid = triton.cdiv(count, DECODED_AT_ONCE.value), triton.cdiv(depth, STEP.value)
    shape = grid[0] * DECODED_AT_ONCE.value, grid[1] * STEP.value
    out = weight.arrays.codes.new_empty(shape, dtype=weight.dtype)
    _decode[grid](weight.arrays, weight.table, rows, out, count, F=weight.format, **FUSED)
    return out[:, : aligned_size(depth)]


@triton.jit(do_not_specialize=["count"])
def _decode(
    w: Arrays, table: tl.tensor, rows: tl.tensor, out: tl.tensor, count: tl.tensor, F: tl.constexpr
) -> None:
    row = (tl.program_id(0) * DECODED_AT_ONCE + tl.arange(0, DECODED_AT_ONCE))[:, None]
    own, step = tl.minimum(row, count - 1), tl.program_id(1)
    if rows is not None:
        own = tl.load(rows + own)
    own = own.to(tl.int64)
    first, second = read_step(w, table, own, step, out, F)
    out += (row.to(tl.int64) * tl.num_programs(1) + step) * STEP + tl.arange(0, RUN)[None, :]
    tl.store(out, weights_of(first, w, own, step * STEP, F))
    tl.store(out + RUN, weights_of(second, w, own, step * STEP + RUN, F))


@triton.jit
def read_step(
    w: Arrays,
    table: tl.tensor,
    own: tl.tensor,
    step: tl.tensor,
    like: tl.tensor,
    F: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the values of two runs of codes, as [output, input].

    `own` is a column of rows, and `like` is any pointer to the working precision.
    """
    if w.scales is None:
        width: tl.constexpr = (F.depth + 15) // 16 * 16
        index = step * STEP + tl.arange(0, RUN)[None, :]
        first = tl.load(w.codes + own * width + index, index < width, 0.0)
        second = tl.load(w.codes + own * width + index + RUN, index + RUN < width, 0.0)
    elif F.lookup is not None:
        pairs = tl.load(_bytes_of(w.codes, own, step, 4, F.depth))
        first, second = tl.inline_asm_elementwise(
            F.lookup,
            "=r,=r,=r,=r,r",
            [pairs],
            (like.dtype.element_ty, like.dtype.element_ty),
            True,
            4,
        )
    else:
        first, second = _read_plane(w.codes, own, step, F.low_width, F.depth)
        if w.high_bits is not None:
            above_first, above_second = _read_plane(w.high_bits, own, step, F.high_width, F.depth)
            first |= above_first << F.low_width
            second |= above_second << F.low_width
        first, second = _value(first, table, F), _value(second, table, F)
    return first, second


@triton.jit
def weights_of(
    values: tl.tensor, w: Arrays, own: tl.tensor, start: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """Scales the values of the run that begins at the input `start`, in float32."""
    weights = centred(values, w, own, start, F).to(tl.float32) * scale_of(w, own, start, F)
    if w.minima is not None and not F.has_zero_points:
        minimum = _factor(w.minima, w.splits, own, start, F.span, F.depth)
        if w.coarse_minima is not None:
            minimum *= _factor(w.coarse_minima, None, own, start, F.coarse_minimum_span, F.depth)
        weights -= minimum
    return weights


@triton.jit
def centred(
    values: tl.tensor, w: Arrays, own: tl.tensor, start: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """Subtracts the zero points. The results are small integers, which any float type holds."""
    if F.has_zero_points:
        values -= _factor(w.minima, w.splits, own, start, F.span, F.depth).to(values.dtype)
    return values


@triton.jit
def scale_of(w: Arrays, own: tl.tensor, start: tl.tensor, F: tl.constexpr) -> tl.tensor:
    scale = _factor(w.scales, w.splits, own, start, F.span, F.depth)
    if w.coarse_scales is not None:
        scale *= _factor(w.coarse_scales, None, own, start, F.coarse_span, F.depth)
    return scale


@triton.jit
def _factor(
    numbers: tl.tensor,
    splits: tl.tensor,
    own: tl.tensor,
    start: tl.tensor,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns a run's numbers, or a column of them if each row has one for the whole run."""
    count: tl.constexpr = (DEPTH + SPAN - 1) // SPAN
    if splits is not None:
        index = tl.minimum(start + tl.arange(0, RUN), DEPTH - 1)[None, :]
        found = tl.load(
            numbers + own * (count + 1) + (index + SPAN - tl.load(splits + own)) // SPAN
        )
    elif count == 1 or SPAN % RUN.value == 0:
        found = tl.load(numbers + own * count + tl.minimum(start // SPAN, count - 1))
    elif RUN % SPAN == 0:  # Each number is loaded once, and then repeated in registers.
        index = tl.minimum(start // SPAN + tl.arange(0, RUN // SPAN), count - 1)[None, :]
        few = tl.load(numbers + own * count + index).to(tl.float32)
        repeated = tl.broadcast_to(few[:, :, None], (few.shape[0], RUN // SPAN, SPAN))
        found = tl.reshape(repeated, (few.shape[0], RUN))
    else:
        index = tl.minimum(start + tl.arange(0, RUN), DEPTH - 1)[None, :]
        found = tl.load(numbers + own * count + index // SPAN)
    return found.to(tl.float32)


@triton.jit
def _bytes_of(
    plane: tl.tensor, own: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Points at the 64 bytes that hold a step's first run."""
    row_runs: tl.constexpr = ((DEPTH + STEP - 1) // STEP * 2 * WIDTH + 7) // 8
    return plane + (own * row_runs + step * WIDTH // 4) * RUN + tl.arange(0, RUN)[None, :]


@triton.jit
def _read_plane(
    plane: tl.tensor, own: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    place = _bytes_of(plane, own, step, WIDTH, DEPTH)
    if WIDTH == 8:
        first, second = tl.load(place).to(tl.int32), tl.load(place + RUN).to(tl.int32)
    else:
        both = tl.load(place).to(tl.int32) >> 2 * step * WIDTH % 8
        first, second = both & (1 << WIDTH) - 1, both >> WIDTH & (1 << WIDTH) - 1
    return first, second


@triton.jit
def _value(codes: tl.tensor, table: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Moves bits into a float32, which is several times as quick as converting an integer."""
    if table is not None:
        values = tl.load(table + codes)
    elif F.is_fp8:
        bits = (codes & 0x7F) << 20 | (codes & 0x80) << 24
        values = bits.to(tl.float32, bitcast=True) * 2.0**120
    else:
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + F.zero)
    return values
