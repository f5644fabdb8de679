"""Rotary embeddings, alone or fused with the write to the KV cache.

The angles are given per row, so these kernels serve both RoPE and M-RoPE.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels import FUSED
from foveal.backends.cuda.kernels.paging import find_sequence, find_slots, read_entry
from foveal.backends.cuda.kernels.rowwise import strided
from foveal.backends.ops import Paging

HEADS_AT_ONCE = tl.constexpr(8)


class Rotation(NamedTuple):
    """The arguments of `Ops.rotary`, with the defaults filled in."""

    angles: Tensor
    head_dim: int
    distance: int

    def matches(self, other: "Rotation") -> bool:
        return self.angles is other.angles and self[1:] == other[1:]


def rotary(x: Tensor, rotation: Rotation, dtype: torch.dtype) -> Tensor:
    out, heads = x.new_empty(x.shape, dtype=dtype), x.shape[1] // rotation.head_dim
    _rotary[len(x), triton.cdiv(heads, HEADS_AT_ONCE.value)](
        *strided(x), rotation.angles, out, HEADS=heads, SIZE=rotation.head_dim, **_pairs(rotation)
    )
    return out


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None, paging: Paging, layer: int
) -> Tensor:
    """Returns the rotated queries, and caches k and v. Padding rows are not cached."""
    keys, values = paging.cache[layer]
    out, (_, kv_heads, size) = q.new_empty(q.shape, dtype=keys.dtype), keys.shape
    heads = q.shape[1] // size
    _rotate_and_store[len(q), triton.cdiv(heads, HEADS_AT_ONCE.value)](
        *strided(q),
        *strided(k),
        *strided(v),
        rotation and rotation.angles,
        out,
        keys,
        values,
        paging.sequences,
        len(paging.sequences),
        paging.block_ids,
        SLOT_STRIDE=keys.stride(0),
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        **_pairs(rotation),
    )
    return out


def _pairs(rotation: Rotation | None) -> dict[str, int]:
    pairs, distance = (rotation.angles.shape[1] // 2, rotation.distance) if rotation else (0, 1)
    return {"PAIRS": pairs, "DISTANCE": distance} | FUSED


@triton.jit
def _rotary(
    x: tl.tensor,
    x_stride: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    _move(x + row * x_stride, out + row * HEADS * SIZE, angles, HEADS, SIZE, PAIRS, DISTANCE)


@triton.jit(do_not_specialize=["count"])
def _rotate_and_store(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    block_ids: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    _move(q + row * q_stride, out + row * HEADS * SIZE, angles, HEADS, SIZE, PAIRS, DISTANCE)
    if tl.program_id(1) * HEADS_AT_ONCE < KV_HEADS:
        entry, done = find_sequence(sequences, count, tl.program_id(0), 1)
        _, rows, position, first_block = read_entry(entry, done)
        if rows > 0:
            place = find_slots(block_ids + first_block, position, rows > 0) * SLOT_STRIDE
            _move(k + row * k_stride, keys + place, angles, KV_HEADS, SIZE, PAIRS, DISTANCE)
            _move(v + row * v_stride, values + place, None, KV_HEADS, SIZE, 0, 1)


@triton.jit
def _move(
    source: tl.tensor,
    target: tl.tensor,
    angles: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
) -> None:
    """Copies this program's heads of its row, and turns each one's first PAIRS on the way."""
    head = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    if PAIRS > 0:
        pair = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
        low = head * SIZE + pair // DISTANCE * 2 * DISTANCE + pair % DISTANCE
        live = (head < HEADS) & (pair < PAIRS)
        first = tl.load(source + low, live, 0.0).to(tl.float32)
        second = tl.load(source + low + DISTANCE, live, 0.0).to(tl.float32)
        own = angles + tl.program_id(0).to(tl.int64) * 2 * PAIRS + pair
        cos, sin = tl.load(own, pair < PAIRS, 0.0), tl.load(own + PAIRS, pair < PAIRS, 0.0)
        tl.store(target + low, first * cos - second * sin, live)
        tl.store(target + low + DISTANCE, second * cos + first * sin, live)
    if SIZE > 2 * PAIRS:
        rest = 2 * PAIRS + tl.arange(0, triton.next_power_of_2(SIZE - 2 * PAIRS))[None, :]
        place, is_own = head * SIZE + rest, (head < HEADS) & (rest < SIZE)
        tl.store(target + place, tl.load(source + place, is_own), is_own)
