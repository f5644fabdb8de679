"""Attention by tiles of queries, with a running softmax over tiles of keys."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels import FUSED
from foveal.backends.cuda.kernels.paging import find_sequence, find_slots, read_entry, tile_count
from foveal.backends.cuda.kernels.rowwise import strided
from foveal.backends.ops import Paging, Scoring

MIN_TILE = 16  # Tensor cores need at least this many values along each axis of a tile.
MAX_PARTITIONS = tl.constexpr(32)
LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are kept in base 2, for the hardware's exp2.
NO_WINDOW = 1 << 30
# With these sizes, the queries and two buffers of keys and values fit the smallest GPUs' 99 KiB of
# shared memory.
KEY_TILE_BYTES, QUERY_TILE_VALUES = 16 << 10, 64 * 128


class Tiles(NamedTuple):
    queries: int
    keys: int
    channels: int  # The head size, padded to a power of two.
    buffers: int  # With two, the next keys and values load while these are in use.

    @classmethod
    def of(cls, q: Tensor, head_dim: int) -> "Tiles":
        channels = max(MIN_TILE, triton.next_power_of_2(head_dim))
        # float32 does not use tensor cores, and a large tile of it would spill registers.
        largest = 64 if q.itemsize == 2 else MIN_TILE
        queries, keys = QUERY_TILE_VALUES // channels, KEY_TILE_BYTES // (channels * q.itemsize)
        sides = (max(MIN_TILE, min(largest, side)) for side in (queries, keys))
        return cls(next(sides), next(sides), channels, 2 if keys >= MIN_TILE else 0)

    def options(self, lookups: int = 0) -> dict[str, int]:
        """Triton shares its stages out among a load and the lookups that lead to it."""
        sizes = {"QUERIES": self.queries, "KEYS": self.keys, "CHANNELS": self.channels}
        return sizes | {"num_stages": 1 + self.buffers * (1 + lookups)} | FUSED


def paged_attention(
    q: Tensor,
    paging: Paging,
    layer: int,
    scoring: Scoring,
    lookahead: Tensor | None,
    sinks: Tensor | None,
    programs: int,
) -> Tensor:
    """A tile holds all the query heads that share a KV head, so keys are read once for them.

    A graph cannot know its sequences' lengths. So one launch takes those that fit the smallest
    tile, as a decode does, and another takes the rest in large tiles.

    `programs` fill the GPU. If a step has fewer tiles, its keys are cut into partitions too.
    """
    keys, values = paging.cache[layer]
    (_, kv_heads, size), sequences = keys.shape, min(len(paging.sequences), len(q))
    group, tiles = q.shape[1] // size // kv_heads, Tiles.of(q, size)
    small = max(MIN_TILE, triton.next_power_of_2(group))
    large = max(small, tiles.queries)
    launches = {True: (sequences, small)}
    if len(q) > small // group:
        launches[False] = tile_count(len(q), sequences, large // group), large
    busy = kv_heads * max(sequences, len(q) // (large // group))
    partitions = min(MAX_PARTITIONS.value, triton.cdiv(programs, busy))

    out, vectors = q.new_empty(q.shape), q.numel() // size if partitions > 1 else 1
    log_totals = q.new_empty(vectors, partitions, dtype=torch.float32)
    parts = log_totals.new_empty(vectors, partitions, size)
    for is_short, (count, queries) in launches.items():
        _paged[count, kv_heads, partitions](
            q,
            keys,
            values,
            out,
            parts,
            log_totals,
            paging.sequences,
            sequences,
            paging.block_ids,
            lookahead,
            sinks,
            float(scoring.scale),
            float(scoring.cap) or None,
            scoring.window or NO_WINDOW,
            IS_SHORT=is_short,
            SHORT_ROWS=small // group,
            SLOT_STRIDE=keys.stride(0),
            KV_HEADS=kv_heads,
            GROUP=group,
            SIZE=size,
            **tiles._replace(queries=queries).options(lookups=1),
        )
    if partitions > 1:
        _merge[(vectors,)](
            parts, log_totals, out, partitions, SIZE=size, CHANNELS=tiles.channels, **FUSED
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
        **tiles.options(),
    )
    return out


@triton.jit(do_not_specialize=["count", "window"])
def _paged(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    block_ids: tl.tensor,
    lookahead: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    IS_SHORT: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    kv_head, partition, partitions = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if IS_SHORT:
        entry, done = sequences + 4 * tl.program_id(0), 0
    else:
        entry, done = find_sequence(sequences, count, tl.program_id(0), QUERIES // GROUP)
    first_row, rows, first_position, first_block = read_entry(entry, done)
    if (rows <= 0) | ((done + rows <= SHORT_ROWS) != IS_SHORT):
        return
    token, member = tl.arange(0, QUERIES) // GROUP, tl.arange(0, QUERIES) % GROUP
    is_own = token < tl.minimum(rows, QUERIES // GROUP)
    vector = ((first_row + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + member
    channel = tl.arange(0, CHANNELS)[None, :]
    live = is_own[:, None] & (channel < SIZE)
    queries = tl.load(q + vector[:, None] * SIZE + channel, live, 0.0)

    peak, total, mixed = _nothing_yet(QUERIES, CHANNELS)
    if sinks is not None:
        peak = tl.where(partition == 0, tl.load(sinks + kv_head * GROUP + member) * LOG2_E, peak)
        total = tl.where(partition == 0, 1.0, total)
    newest = first_position + token
    if lookahead is not None:
        newest += tl.load(lookahead + first_row + token, is_own, 0)

    # This program takes one partition of the keys that any of the tile's queries can see.
    oldest = tl.maximum(first_position + 1 - window, 0) // KEYS * KEYS
    end = tl.max(tl.where(is_own, newest, 0), 0) + 1
    share = ((end - oldest - 1) // (partitions * KEYS) + 1) * KEYS
    begin = oldest + partition * share
    for start in range(begin, tl.minimum(begin + share, end), KEYS):
        position = start + tl.arange(0, KEYS)
        slot = find_slots(block_ids + first_block, position, position < end)
        place = slot[:, None] * SLOT_STRIDE + kv_head * SIZE + channel
        stored = (position < end)[:, None] & (channel < SIZE)  # Other slots hold garbage.
        k, v = tl.load(keys + place, stored, 0.0), tl.load(values + place, stored, 0.0)
        age = (first_position + token)[:, None] - position[None, :]
        seen = (position[None, :] <= newest[:, None]) & (age < window)
        peak, total, mixed = _absorb(queries, k, v, seen, scale, cap, peak, total, mixed)

    total = tl.where(total == 0, 1.0, total)  # A query that saw no key keeps a peak of -inf.
    mixed /= total[:, None]
    if partitions == 1:
        tl.store(out + vector[:, None] * SIZE + channel, mixed, live)
    else:
        part = vector * partitions + partition
        tl.store(log_totals + part, peak + tl.log2(total), is_own)
        tl.store(parts + part[:, None] * SIZE + channel, mixed, live)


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
