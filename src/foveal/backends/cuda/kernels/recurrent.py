"""A short convolution, and the gated delta rule. `Paging` says where states are read and saved."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.backends.cuda.kernels import FUSED
from foveal.backends.cuda.kernels.paging import find_sequence
from foveal.backends.cuda.kernels.rowwise import strided
from foveal.backends.ops import Paging

CHANNELS_AT_ONCE = tl.constexpr(1024)
# One warp holds this many columns of a head's state in registers, so its sums need no barrier.
VALUES_AT_ONCE = tl.constexpr(16)


def causal_conv(x: Tensor, weight: Tensor, has_silu: bool, paging: Paging, layer: int) -> Tensor:
    out, (taps, channels) = x.new_empty(x.shape, dtype=torch.float32), weight.shape
    _causal_conv[len(x), triton.cdiv(channels, CHANNELS_AT_ONCE.value)](
        *strided(x),
        weight,
        paging.cache.inputs[layer],
        paging.sequences,
        len(paging.sequences),
        paging.block_ids,
        out,
        TAPS=taps,
        CHANNELS=channels,
        HAS_SILU=has_silu,
        **FUSED,
    )
    return out


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    rates: Tensor,
    dt_bias: Tensor,
    paging: Paging,
    layer: int,
) -> Tensor:
    states, out = paging.cache.matrices[layer], v.new_empty(v.shape, dtype=torch.float32)
    (_, heads, key_dim, value_dim), sequences = states.shape, min(len(paging.sequences), len(q))
    _delta_rule[sequences, heads, triton.cdiv(value_dim, VALUES_AT_ONCE.value)](
        *(each for x in (q, k, v, a, b) for each in strided(x)),
        rates,
        dt_bias,
        states,
        paging.sequences,
        paging.block_ids,
        out,
        HEADS=heads,
        GROUP=heads * key_dim // k.shape[1],
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        num_warps=1,
        **FUSED,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _causal_conv(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    states: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HAS_SILU: tl.constexpr,
) -> None:
    entry, done = find_sequence(sequences, count, tl.program_id(0), 1)
    if done >= tl.load(entry + 1):
        return
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS_AT_ONCE + tl.arange(0, CHANNELS_AT_ONCE)
    live, total = channel < CHANNELS, tl.full([CHANNELS_AT_ONCE], 0, tl.float32)
    source = tl.load(slots + 2 * (row - done)).to(tl.int64) * (TAPS - 1)
    target = tl.load(slots + 2 * row + 1).to(tl.int64) * (TAPS - 1)
    for tap in tl.static_range(TAPS):
        if TAPS - 1 - tap <= done:
            value = tl.load(x + (row + tap + 1 - TAPS) * x_stride + channel, live).to(tl.float32)
        else:
            value = tl.load(states + (source + done + tap) * CHANNELS + channel, live)
        total += value * tl.load(weight + tap * CHANNELS + channel, live)
        if tap > 0 and target > 0:
            tl.store(states + (target + tap - 1) * CHANNELS + channel, value, live)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(out + row * CHANNELS + channel, total, live)


@triton.jit
def _delta_rule(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    a: tl.tensor,
    a_stride: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    rates: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,
    sequences: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    """A program takes a sequence's rows in turn, for some columns of one head's state."""
    entry, head = sequences + 4 * tl.program_id(0), tl.program_id(1)
    first_row, rows = tl.load(entry).to(tl.int64), tl.load(entry + 1)
    if rows == 0:
        return
    key = tl.arange(0, triton.next_power_of_2(KEY_DIM))[:, None]
    value = tl.program_id(2) * VALUES_AT_ONCE + tl.arange(0, VALUES_AT_ONCE)[None, :]
    has_key, has_value = key < KEY_DIM, value < VALUE_DIM
    key_column, value_column = head // GROUP * KEY_DIM + key, head * VALUE_DIM + value
    size: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    states += (head * KEY_DIM + key) * VALUE_DIM + value
    source = tl.load(slots + 2 * first_row).to(tl.int64)
    state = tl.load(states + source * size, has_key & has_value, 0.0)
    rate, shift = tl.load(rates + head), tl.load(dt_bias + head)
    for done in tl.range(0, rows, num_stages=3):
        row = first_row + done
        query = tl.load(q + row * q_stride + key_column, has_key, 0.0).to(tl.float32)
        own_key = tl.load(k + row * k_stride + key_column, has_key, 0.0).to(tl.float32)
        own_value = tl.load(v + row * v_stride + value_column, has_value, 0.0).to(tl.float32)
        gate, beta = tl.load(a + row * a_stride + head) + shift, tl.load(b + row * b_stride + head)
        state *= tl.exp(-rate * (tl.maximum(gate, 0.0) + tl.log(1 + tl.exp(-tl.abs(gate)))))
        state += own_key * ((own_value - tl.sum(own_key * state, 0)[None, :]) / (1 + tl.exp(-beta)))
        mixed = tl.sum(query * state, 0)[None, :]
        tl.store(out + row * HEADS * VALUE_DIM + value_column, mixed, has_value)
        target = tl.load(slots + 2 * row + 1).to(tl.int64)
        if target > 0:
            tl.store(states + target * size, state, has_key & has_value)
