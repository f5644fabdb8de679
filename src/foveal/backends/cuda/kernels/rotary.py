"""Rotary embeddings, alone or fused with the write to the KV cache.

The angles are given per row, so these kernels serve both RoPE and M-RoPE.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels.paging import find_slots, find_tile
from foveal.backends.cuda.kernels.rowwise import strided
from foveal.backends.ops import Paging

HEADS_AT_ONCE = tl.constexpr(8)


def rotary(x: Tensor, angles: Tensor, dtype: torch.dtype) -> Tensor:
    out, size = x.new_empty(x.shape, dtype=dtype), angles.shape[1]
    heads = x.shape[1] // size
    _rotary[len(x), triton.cdiv(heads, HEADS_AT_ONCE.value)](
        *strided(x), angles, out, HEADS=heads, SIZE=size, PAIRS=_pairs(size), enable_fp_fusion=True
    )
    return out


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, paging: Paging, layer: int
) -> Tensor:
    """Returns the rotated queries, and caches k and v. Padding rows are not cached."""
    keys, values = paging.cache[layer]
    out, (_, kv_heads, size) = q.new_empty(q.shape, dtype=keys.dtype), keys.shape
    heads = q.shape[1] // size
    _rotate_and_store[len(q), triton.cdiv(heads, HEADS_AT_ONCE.value)](
        *strided(q),
        *strided(k),
        *strided(v),
        angles,
        out,
        keys,
        values,
        paging.sequences,
        len(paging.sequences),
        paging.block_ids,
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        PAIRS=_pairs(size),
        enable_fp_fusion=True,
    )
    return out


def _pairs(size: int) -> int:
    return int(triton.next_power_of_2(triton.cdiv(size, 2)))


@triton.jit
def _rotary(
    x: tl.tensor,
    x_stride: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    _move(x + row * x_stride, out + row * HEADS * SIZE, angles, HEADS, SIZE, PAIRS)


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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    _move(q + row * q_stride, out + row * HEADS * SIZE, angles, HEADS, SIZE, PAIRS)
    if tl.program_id(1) * HEADS_AT_ONCE < KV_HEADS:
        _, rows, position, first_block = find_tile(sequences, count, tl.program_id(0), 1)
        if rows > 0:
            place = find_slots(block_ids + first_block, position, rows > 0) * KV_HEADS * SIZE
            _move(k + row * k_stride, keys + place, angles, KV_HEADS, SIZE, PAIRS)
            _move(v + row * v_stride, values + place, None, KV_HEADS, SIZE, PAIRS)


@triton.jit
def _move(
    source: tl.tensor,
    target: tl.tensor,
    angles: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Copies this program's heads of its row, and rotates them if `angles` is given."""
    head = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    low = tl.arange(0, PAIRS)[None, :]
    high = low + (SIZE + 1) // 2
    has_low, has_high = (head < HEADS) & (low < (SIZE + 1) // 2), (head < HEADS) & (high < SIZE)
    first = tl.load(source + head * SIZE + low, has_low, 0.0).to(tl.float32)
    second = tl.load(source + head * SIZE + high, has_high, 0.0).to(tl.float32)
    if angles is not None:
        own = angles + tl.program_id(0).to(tl.int64) * SIZE
        cos, sin = tl.load(own + low, high < SIZE, 0.0), tl.load(own + high, high < SIZE, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(target + head * SIZE + low, first, has_low)
    tl.store(target + head * SIZE + high, second, has_high)
