"""Sorts rows by their experts or adapters, so that a tile of rows shares its weights."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels import FUSED

SCANNED_AT_ONCE = tl.constexpr(1024)


class Groups(NamedTuple):
    counts: Tensor  # [group]
    members: Tensor  # [group, row]: the indices of the choices that name the group, in order.


def group(choices: Tensor, keys: Tensor) -> Groups:
    """Makes a group for each key. A row of `choices` names none twice."""
    counts, members = keys.new_empty(len(keys)), keys.new_empty(len(keys), len(choices))
    _group[(len(keys),)](choices, choices.numel(), keys, counts, members, len(choices), **FUSED)
    return Groups(counts, members)


@triton.jit(do_not_specialize=["total", "rows"])
def _group(
    choices: tl.tensor,
    total: tl.tensor,
    keys: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
) -> None:
    group, found = tl.program_id(0), 0
    key = tl.load(keys + group)
    for start in range(0, total, SCANNED_AT_ONCE):
        each = start + tl.arange(0, SCANNED_AT_ONCE)
        is_own = (each < total) & (tl.load(choices + each, each < total, 0) == key)
        places = found + tl.cumsum(is_own.to(tl.int32), 0)
        tl.store(members + group * rows + places - 1, each, is_own)
        found = tl.max(places, 0)
    tl.store(counts + group, found)


@triton.jit
def read_counts(counts: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    each = tl.arange(0, triton.next_power_of_2(GROUPS))
    return tl.load(counts + each, each < GROUPS, 0)


@triton.jit
def count_tiles(sizes: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.cdiv(sizes, ROWS), 0)


@triton.jit
def find_members(
    sizes: tl.tensor, members: tl.tensor, rows: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns a tile's group, its members, and which of its lanes have one."""
    tiles = tl.cdiv(sizes, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(is_earlier.to(tl.int32), 0)
    place = (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    live = place < tl.sum(tl.where(tl.arange(0, sizes.shape[0]) == group, sizes, 0), 0)
    return group.to(tl.int64), tl.load(members + group * rows + place, live, 0).to(tl.int64), live
