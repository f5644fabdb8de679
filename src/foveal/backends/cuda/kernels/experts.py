"""A mixture of experts. A choice is one of a row's experts, and has a row of its own in between."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels import FUSED
from foveal.backends.cuda.kernels.grouping import Groups, count_tiles, find_members, read_counts
from foveal.backends.cuda.kernels.packed import Arrays, Packed
from foveal.backends.cuda.kernels.quantized import Tile, multiply, prepared
from foveal.backends.cuda.kernels.rowwise import strided
from foveal.backends.ops import Routing

SUMMED_AT_ONCE = tl.constexpr(512)


def route(logits: Tensor, scales: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Returns each row's experts, and their weights."""
    shape = len(logits), routing.per_token
    choices, weights = scales.new_empty(shape, dtype=torch.int32), scales.new_empty(shape)
    _route[(len(logits),)](
        *strided(logits),
        routing.sigmoid_bias,
        scales,
        choices,
        weights,
        EXPERTS=len(scales),
        CHOSEN=routing.per_token,
        RENORMALIZES=routing.renormalizes,
        num_warps=1,
        **FUSED,
    )
    return choices, weights


def expert_product(
    x: Tensor, stack: Packed, bias: Tensor | None, groups: Groups, tile: Tile, out: Tensor
) -> None:
    """Fills the rows of `out` that are the choices of these groups, whose matrices are stacked.

    `x` has a row for each choice, or one for all the choices of a token.
    """
    (choices, outputs), experts = out.shape, len(groups.counts)
    most_tiles = min(choices, choices // tile.rows + experts)
    _expert_product[most_tiles, triton.cdiv(outputs, tile.columns)](
        *prepared(x, stack),
        stack.arrays,
        stack.table,
        bias,
        *groups,
        groups.members.shape[1],
        out,
        F=stack.format,
        EXPERTS=experts,
        SHARING=choices // len(x),
        OUTPUTS=outputs,
        **tile.options,
    )


def combine(outputs: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    """Sums each row's choices in their order, so the result does not vary from run to run."""
    (rows, chosen), width = weights.shape, outputs.shape[1]
    out = outputs.new_empty(rows, width)
    _combine[rows, triton.cdiv(width, SUMMED_AT_ONCE.value)](
        outputs, weights, *strided(residual), out, CHOSEN=chosen, WIDTH=width, **FUSED
    )
    return out


@triton.jit
def _route(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    sigmoid_bias: tl.tensor,
    scales: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALIZES: tl.constexpr,
) -> None:
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(EXPERTS))
    values = tl.load(logits + row * logits_stride + each, each < EXPERTS, float("-inf"))
    keys = values
    if sigmoid_bias is not None:
        keys = tl.sigmoid(values) + tl.load(sigmoid_bias + each, each < EXPERTS, 0.0)
    # A row of padding may hold NaN, and must still name experts that exist.
    keys = tl.where(keys == keys, keys, float("-inf"))
    rank = tl.full(each.shape, CHOSEN, tl.int32)
    for place in range(CHOSEN):
        is_free = (each < EXPERTS) & (rank == CHOSEN)
        is_best = is_free & (keys == tl.max(tl.where(is_free, keys, float("-inf")), 0))
        rank = tl.where(each == tl.min(tl.where(is_best, each, EXPERTS), 0), place, rank)
    is_chosen = rank < CHOSEN
    if sigmoid_bias is None:
        shares = tl.exp(values - tl.max(keys, 0))
        total = tl.sum(tl.where(is_chosen, shares, 0.0) if RENORMALIZES else shares, 0)
    else:
        shares = tl.sigmoid(values)
        total = tl.sum(tl.where(is_chosen, shares, 0.0), 0) + 1e-6 if RENORMALIZES else 1.0
    shares *= tl.load(scales + each, is_chosen, 0.0) / total
    tl.store(choices + row * CHOSEN + rank, each, is_chosen)
    tl.store(weights + row * CHOSEN + rank, shares, is_chosen)


@triton.jit(do_not_specialize=["counts", "members", "rows"])
def _expert_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: Arrays,
    table: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    F: tl.constexpr,
    EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sizes = read_counts(counts, EXPERTS)
    if tl.program_id(0) >= count_tiles(sizes, ROWS):
        return
    expert, choice, live = find_members(sizes, members, rows, tl.program_id(0), ROWS)
    choice, live = choice[None, :], live[None, :]
    output = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    own = expert * OUTPUTS + tl.minimum(output, OUTPUTS - 1)
    sums = multiply(x, x_scales, choice // SHARING, live, w, table, own, 0, F.depth, F)
    if bias is not None:
        sums += tl.load(bias + own)
    tl.store(out + choice * OUTPUTS + output, sums, live & (output < OUTPUTS))


@triton.jit
def _combine(
    outputs: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SUMMED_AT_ONCE + tl.arange(0, SUMMED_AT_ONCE)
    total = tl.full([SUMMED_AT_ONCE], 0, tl.float32)
    for place in tl.static_range(CHOSEN):
        choice = row * CHOSEN + place
        total += tl.load(weights + choice) * tl.load(
            outputs + choice * WIDTH + column, column < WIDTH
        )
    if residual is not None:
        total += tl.load(residual + row * residual_stride + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
