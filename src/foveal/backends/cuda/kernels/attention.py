"""Attention by tiles of queries, with a running softmax over tiles of keys."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels.paging import find_slots, find_tile, tile_count
from foveal.backends.cuda.kernels.rowwise import strided
from foveal.backends.ops import Paging, Scoring

MIN_TILE = 16  # Tensor cores need at least this many values along each axis of a tile.
MAX_PARTITIONS = tl.constexpr(32)
LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are kept in base 2, for the hardware's exp2.
NO_WINDOW = 1 << 30
# With this size, the queries and two pipeline stages fit the smallest GPUs' 99 KiB shared memory.
KEY_TILE_BYTES = 16 << 10
DECODE_ROWS = 4  # A step with at most this many rows per sequence counts as decoding.


class Tiles(NamedTuple):
    queries: int
    keys: int
    channels: int  # The head size, padded to a power of two.

    @classmethod
    def of(cls, q: Tensor, head_dim: int) -> "Tiles":
        channels = max(MIN_TILE, triton.next_power_of_2(head_dim))
        fitting = max(MIN_TILE, KEY_TILE_BYTES // (channels * q.itemsize))
        # float32 does not use tensor cores, and a large tile of it would spill registers.
        largest = 64 if q.itemsize == 2 else MIN_TILE
        return cls(largest, min(largest, fitting), channels)

    @property
    def options(self) -> dict[str, int]:
        warps = 8 if self.queries * self.channels > 64 * 128 else 4
        return {"num_warps": warps, "num_stages": 2, "enable_fp_fusion": True}


def paged_attention(
    q: Tensor, paging: Paging, layer: int, scoring: Scoring, programs: int
) -> Tensor:
    """A tile holds all the query heads that share a KV head, so keys are read once for them.

    `programs` fill the GPU. If a step has fewer tiles, its keys are cut into partitions too.
    """
    keys, values = paging.cache[layer]
    (_, kv_heads, size), sequences = keys.shape, len(paging.sequences)
    group, tiles = q.shape[1] // size // kv_heads, Tiles.of(q, size)
    queries = MIN_TILE if len(q) <= DECODE_ROWS * sequences else tiles.queries
    tiles = tiles._replace(queries=max(queries, triton.next_power_of_2(group)))
    tokens = tiles.queries // group
    count = tile_count(len(q), sequences, tokens)
    partitions = min(MAX_PARTITIONS.value, triton.cdiv(programs, count * kv_heads))

    out = parts = q.new_empty(q.shape)
    log_totals = None
    if partitions > 1:
        log_totals = q.new_empty(q.numel() // size, partitions, dtype=torch.float32)
        parts = log_totals.new_empty(*log_totals.shape, size)
    _paged[count, kv_heads, partitions](
        q,
        keys,
        values,
        parts,
        log_totals,
        paging.sequences,
        sequences,
        paging.block_ids,
        float(scoring.scale),
        float(scoring.cap) or None,
        scoring.window or NO_WINDOW,
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=size,
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        CHANNELS=tiles.channels,
        **tiles.options,
    )
    if log_totals is not None:
        _merge[(len(parts),)](
            parts, log_totals, out, partitions, SIZE=size, CHANNELS=tiles.channels, **tiles.options
        )
    return out


def full_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, head_dim: int, scale: float
) -> Tensor:
    """Attends without a mask. `bounds` is [tile, 4]: query start and end, key start and end."""
    out, tiles = q.new_empty(q.shape), Tiles.of(q, head_dim)
    _full[len(bounds), q.shape[1] // head_dim](
        *strided(q),
        *strided(k),
        *strided(v),
        *strided(out),
        bounds,
        float(scale),
        SIZE=head_dim,
        QUERIES=tiles.queries,
        KEYS=tiles.keys,
        CHANNELS=tiles.channels,
        **tiles.options,
    )
    return out


@triton.jit(do_not_specialize=["count", "window"])
def _paged(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    block_ids: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    kv_head, partition, partitions = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row, rows, first_position, first_block = find_tile(
        sequences, count, tl.program_id(0), QUERIES // GROUP
    )
    if rows <= 0:
        return
    token, member = tl.arange(0, QUERIES) // GROUP, tl.arange(0, QUERIES) % GROUP
    vector = ((first_row + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + member
    channel = tl.arange(0, CHANNELS)[None, :]
    live = (token < rows)[:, None] & (channel < SIZE)
    queries = tl.load(q + vector[:, None] * SIZE + channel, live, 0.0)

    # This program takes one partition of the keys that any of the tile's queries can see.
    oldest, end = tl.maximum(first_position + 1 - window, 0) // KEYS * KEYS, first_position + rows
    share = ((end - oldest - 1) // (partitions * KEYS) + 1) * KEYS
    begin = oldest + partition * share
    peak, total, mixed = _nothing_yet(QUERIES, CHANNELS)
    for start in range(begin, tl.minimum(begin + share, end), KEYS):
        position = start + tl.arange(0, KEYS)
        slot = find_slots(block_ids + first_block, position, position < end)
        place = (slot[:, None] * KV_HEADS + kv_head) * SIZE + channel
        stored = (position < end)[:, None] & (channel < SIZE)  # Other slots hold garbage.
        k, v = tl.load(keys + place, stored, 0.0), tl.load(values + place, stored, 0.0)
        age = (first_position + token)[:, None] - position[None, :]
        seen = (age >= 0) & (age < window)
        peak, total, mixed = _absorb(queries, k, v, seen, scale, cap, peak, total, mixed)

    total = tl.where(total == 0, 1.0, total)  # A query that saw no key keeps a peak of -inf.
    if log_totals is not None:
        vector = vector * partitions + partition
        tl.store(log_totals + vector, peak + tl.log2(total), token < rows)
    tl.store(out + vector[:, None] * SIZE + channel, mixed / total[:, None], live)


@triton.jit(do_not_specialize=["partitions"])
def _merge(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    partitions: tl.tensor,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64)
    partition, channel = tl.arange(0, MAX_PARTITIONS), tl.arange(0, CHANNELS)
    part = vector * partitions + partition
    logs = tl.load(log_totals + part, partition < partitions, float("-inf"))
    shares = tl.exp2(logs - tl.max(logs, 0))
    live = (partition < partitions)[:, None] & (channel < SIZE)[None, :]
    mixed = tl.load(parts + part[:, None] * SIZE + channel[None, :], live, 0.0)
    merged = tl.sum(mixed * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(out + vector * SIZE + channel, merged, channel < SIZE)


@triton.jit
def _full(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    bounds: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    bounds += 4 * tl.program_id(0)
    row = (tl.load(bounds) + tl.arange(0, QUERIES)).to(tl.int64)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    column = tl.program_id(1) * SIZE + channel
    live = (row < tl.load(bounds + 1)) & (channel < SIZE)
    queries = tl.load(q + row * q_stride + column, live, 0.0)

    end = tl.load(bounds + 3)
    peak, total, mixed = _nothing_yet(QUERIES, CHANNELS)
    for start in range(tl.load(bounds + 2), end, KEYS):
        key = (start + tl.arange(0, KEYS)).to(tl.int64)
        stored = (key < end)[:, None] & (channel < SIZE)
        keys = tl.load(k + key[:, None] * k_stride + column, stored, 0.0)
        values = tl.load(v + key[:, None] * v_stride + column, stored, 0.0)
        seen = (key < end)[None, :]
        peak, total, mixed = _absorb(queries, keys, values, seen, scale, None, peak, total, mixed)
    tl.store(out + row * out_stride + column, mixed / total[:, None], live)


@triton.jit
def _nothing_yet(QUERIES: tl.constexpr, CHANNELS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Starts each query's online softmax: its top score, sum of weights and weighted values."""
    peak = tl.full([QUERIES], float("-inf"), tl.float32)
    return peak, tl.full([QUERIES], 0, tl.float32), tl.full([QUERIES, CHANNELS], 0, tl.float32)


@triton.jit
def _absorb(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, ...]:
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if cap is not None:  # tanh(u) is 2 sigmoid(2u) - 1.
        scores = (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1) * (cap * LOG2_E)
    else:
        scores *= scale * LOG2_E
    scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    base = tl.where(higher == float("-inf"), 0.0, higher)
    weights, fade = tl.exp2(scores - base[:, None]), tl.exp2(peak - base)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return higher, total * fade + tl.sum(weights, 1), mixed
