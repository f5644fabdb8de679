"""Draws tokens without sorting: top_k and top_p each find their cut-off by bisection."""

import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels import FUSED
from foveal.backends.cuda.kernels.rowwise import strided

LOGITS_AT_ONCE = 8192


def draw(logits: Tensor, largest: Tensor, settings: Tensor, tokens: Tensor) -> None:
    """Overwrites the tokens of the rows that have a temperature and a finite largest logit.

    `settings` is [row, 5]: temperature, floor, top_k, top_p and uniform. No logit is kept that,
    less the largest, is under the floor.
    """
    size = logits.shape[1]
    _draw[(len(logits),)](
        *strided(logits),
        largest,
        settings,
        tokens,
        SIZE=size,
        BLOCK=min(LOGITS_AT_ONCE, triton.next_power_of_2(size)),
        num_warps=16,
        **FUSED,
    )


@triton.jit
def _draw(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    largest: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, settings, top = logits + row * logits_stride, settings + 5 * row, tl.load(largest + row)
    temperature, floor = tl.load(settings), tl.load(settings + 1)
    top_k, top_p = tl.load(settings + 2), tl.load(settings + 3)
    if (temperature == 0) | (top - top != 0):
        return
    if top_k < SIZE:
        floor = _cut_off(logits, top, None, floor, top_k, SIZE, BLOCK)
    total, _, _ = _mass(logits, top, temperature, floor, SIZE, BLOCK)
    if top_p < 1:
        floor = _cut_off(logits, top, temperature, floor, top_p * total, SIZE, BLOCK)
        total, _, _ = _mass(logits, top, temperature, floor, SIZE, BLOCK)

    # The token is the first whose running sum passes the point. If rounding leaves none, it is
    # the last with any weight.
    left, start, token = tl.load(settings + 4) * total, 0, 0
    while start < SIZE:
        each = start + tl.arange(0, BLOCK)
        below_top = tl.load(logits + each, each < SIZE, float("-inf")) - top
        weights = tl.where(below_top >= floor, tl.exp(below_top / temperature), 0.0)
        passes = (weights > 0) & (tl.cumsum(weights, 0) > left)
        first = tl.min(tl.where(passes, each, SIZE), 0)
        token = tl.minimum(first, tl.max(tl.where(weights > 0, each, token), 0))
        left -= tl.sum(weights, 0)
        start = tl.where(first < SIZE, SIZE, start + BLOCK)
    tl.store(tokens + row, token)


@triton.jit
def _cut_off(
    logits: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    low: tl.tensor,
    goal: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the highest floor, from `low` up, that keeps a mass of `goal`.

    Each pass moves a bound on to the nearest logit, so the search ends once it has found the gap.
    """
    high = top - top
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        mass, least_kept, most_dropped = _mass(logits, top, temperature, middle, SIZE, BLOCK)
        low = tl.where(mass >= goal, least_kept, low)
        high = tl.where(mass >= goal, high, most_dropped)
    return low


@triton.jit
def _mass(
    logits: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the weight that a floor keeps, and the nearest logit on each side of it.

    With no temperature, each token weighs 1.
    """
    mass, least_kept = tl.full([BLOCK], 0, tl.float32), tl.full([BLOCK], 0, tl.float32)
    most_dropped = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, SIZE, BLOCK):
        each = start + tl.arange(0, BLOCK)
        below_top = tl.load(logits + each, each < SIZE, float("-inf")) - top
        is_kept = below_top >= floor
        if temperature is None:
            mass += is_kept.to(tl.float32)
        else:
            mass += tl.where(is_kept, tl.exp(below_top / temperature), 0.0)
        least_kept = tl.minimum(least_kept, tl.where(is_kept, below_top, 0.0))
        most_dropped = tl.maximum(most_dropped, tl.where(is_kept, float("-inf"), below_top))
    return tl.sum(mass, 0), tl.min(least_kept, 0), tl.max(most_dropped, 0)
