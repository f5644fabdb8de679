"""Adds each row's LoRA update to a product, by way of its few low-rank values.

A graph is captured before its adapters are loaded, so the kernels find them through a table of
addresses. For each slot it has A as [rank, input], B as [output, rank], and the rank.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels import FUSED
from foveal.backends.cuda.kernels.grouping import Groups, count_tiles, find_members, read_counts
from foveal.backends.cuda.kernels.rowwise import strided

ROWS = tl.constexpr(16)
RANKS = tl.constexpr(16)  # A rank is padded to a multiple of this.
FEATURES = tl.constexpr(128)
MAX_RANK = tl.constexpr(2048)
MAX_SPLITS = tl.constexpr(8)
SPARE_TILES = 7  # With more adapters in a step than this, a program takes several tiles.


def add_updates(y: Tensor, x: Tensor, table: Tensor, groups: Groups, programs: int) -> None:
    """`x` is aligned. Unless its tiles fill the GPU's `programs`, its sums are split too."""
    tiles = min(len(x), triton.cdiv(len(x), ROWS.value) + SPARE_TILES)
    splits = min(MAX_SPLITS.value, triton.cdiv(programs, tiles))
    low = y.new_empty(splits, len(x), MAX_RANK.value)
    common, options = (table, *groups, len(x), low), {"SLOTS": len(table)} | FUSED
    _shrink[tiles, splits](x, *common, INPUTS=x.shape[1], **options)
    _expand[tiles, triton.cdiv(y.shape[1], FEATURES.value)](
        *strided(y), *common, splits, OUTPUTS=y.shape[1], DTYPE=_TYPES[x.dtype], **options
    )


_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    x: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    low: tl.tensor,
    INPUTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    sizes, split = read_counts(counts, SLOTS), tl.program_id(1)
    for tile in range(tl.program_id(0), count_tiles(sizes, ROWS), tl.num_programs(0)):
        slot, row, live = find_members(sizes, members, rows, tile, ROWS)
        a, row, live = _address(table + 3 * slot, x.dtype.element_ty), row[:, None], live[:, None]
        for first in range(0, tl.load(table + 3 * slot + 2).to(tl.int32), RANKS):
            rank, sums = first + tl.arange(0, RANKS)[None, :], tl.full([ROWS, RANKS], 0, tl.float32)
            for start in range(split * FEATURES, INPUTS, tl.num_programs(1) * FEATURES):
                index = start + tl.arange(0, FEATURES)
                inputs = tl.load(
                    x + row * INPUTS + index[None, :], live & (index < INPUTS)[None, :], 0.0
                )
                weights = tl.load(
                    a + rank * INPUTS + index[:, None], (index < INPUTS)[:, None], 0.0
                )
                sums = tl.dot(inputs, weights, sums, input_precision="ieee")
            tl.store(low + (split * rows + row) * MAX_RANK + rank, sums, live)


@triton.jit(do_not_specialize=["rows", "splits"])
def _expand(
    y: tl.tensor,
    y_stride: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    low: tl.tensor,
    splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    sizes, split = read_counts(counts, SLOTS), tl.arange(0, MAX_SPLITS)[:, None, None]
    output = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)[None, :]
    for tile in range(tl.program_id(0), count_tiles(sizes, ROWS), tl.num_programs(0)):
        slot, row, live = find_members(sizes, members, rows, tile, ROWS)
        b, row, live = _address(table + 3 * slot + 1, DTYPE), row[:, None], live[:, None]
        ranks = tl.load(table + 3 * slot + 2).to(tl.int32) // RANKS * RANKS
        place, is_own = y + row * y_stride + output, live & (output < OUTPUTS)
        sums = tl.load(place, is_own, 0.0)
        for first in range(0, ranks, RANKS):
            rank = first + tl.arange(0, RANKS)
            each = low + (split * rows + row[None]) * MAX_RANK + rank[None, None, :]
            values = tl.sum(tl.load(each, live[None] & (split < splits), 0.0), 0)
            weights = tl.load(b + output * ranks + rank[:, None], output < OUTPUTS, 0.0)
            sums = tl.dot(values.to(DTYPE), weights, sums, input_precision="ieee")
        tl.store(place, sums, is_own)


@triton.jit
def _address(entry: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), 16)
