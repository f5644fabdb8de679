"""Every op of the CUDA back end against the reference, on ragged shapes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language as tl

from foveal.backends.backend import KVShape
from foveal.backends.cuda.kernels import paging
from foveal.backends.cuda.ops import CudaOps
from foveal.backends.ops import Paging, Scoring
from foveal.media.views import Normalization, Patching, View
from foveal.parallel.sharded_ops import SplitByInputs, sharded
from gpu.precision import rounding
from support.helpers import InMemory
from support.ops import assert_matches, indices, normal, run

ACTIVATIONS = ["none", "silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid", "clamped_swiglu"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("gated", "biased"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("width", [21, 1030])
def test_linear_with_its_epilogue(cuda, activation, gated, biased, width):
    parts = [InMemory(normal(width, 45, seed=seed, scale=0.2)) for seed in range(1 + gated)]
    bias = normal(width * len(parts)) if biased else None

    def layer(ops, x, *residual):
        return ops.linear(x, ops.load_matrix(parts, bias, gated), activation, *residual)

    assert_matches(cuda, layer, normal(3, 45), normal(3, width))
    assert_matches(cuda, layer, normal(2, 45), tolerance=rounding(cuda, activation != "none"))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(cuda, activation):
    sizes = torch.logspace(-4, 4.8, 300).bfloat16().float().numpy()
    x = np.concatenate([-sizes, [0], sizes], dtype=np.float32)[:, None]

    def layer(ops, x, zeros):
        one = ops.load_matrix([InMemory(np.ones((1, 1), np.float32))])
        return ops.linear(x, one, activation, zeros)

    assert_matches(cuda, layer, x, 0 * x, tolerance=1e-6)


@pytest.mark.parametrize(("activation", "factor_width"), [("none", 1), ("sigmoid", 37)])
def test_elementwise(cuda, activation, factor_width):
    def compute(ops, x, factor, residual):
        total = ops.elementwise(x, residual=residual)
        return ops.elementwise(total, activation, factor, 0.7, residual, bounds=(-1.5, 2))

    x = normal(19, 37, scale=3)
    x[3, 4] = np.nan
    assert_matches(cuda, compute, x, normal(19, factor_width, seed=1), normal(19, 37, seed=2))


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (40, 70), (3, 2305)])
def test_norms(cuda, rows, width):
    x, weight, bias = normal(rows, width) + 3, normal(width, seed=1), normal(width, seed=2)
    added, near = normal(rows, width, seed=3), {"tolerance": rounding(cuda)}
    assert_matches(
        cuda, lambda ops, x, w, b: ops.layer_norm(x, w, b, 1e-2), x, weight, bias, **near
    )
    assert_matches(cuda, lambda ops, x, w, r: ops.rms_norm(x, w, 1e-2, r), x, weight, added)
    assert_matches(cuda, lambda ops, x, w, r: ops.layer_norm(x, w, w, 1e-2, r), x, weight, added)

    def by_head(ops, x, weight):
        return ops.rms_norm(ops.split(x, [3 * width, width])[0], weight, 1e-2)

    assert_matches(cuda, by_head, np.hstack([x, 3 * added, x - 9, x]), weight, **near)


def test_a_residual_is_added_in_the_norm_s_kernel(cuda, stand_in):
    weight = InMemory(normal(70, 33, scale=0.2))

    def block(ops, x, residual, gains):
        total = ops.linear(x, ops.load_matrix([weight]), residual=residual)
        return ops.join([ops.rms_norm(total, gains, 1e-2, residual), total])

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(cuda, block, *(inputs := (normal(5, 33), normal(5, 70), normal(70))))
    assert {"aten::mm", "aten::add"} & {event.name for event in profile.events()} == {"aten::mm"}
    assert_matches(cuda, block, *inputs)


def test_a_sum_that_waits_has_the_values_of_its_own_time(cuda):
    def overwrite(ops, x, residual, rows):
        total = ops.linear(x, ops.load_matrix([InMemory(normal(8, 8))]), residual=residual)
        ops.scatter_rows(residual, rows, x)
        return ops.join([total, residual])

    assert_matches(cuda, overwrite, normal(2, 8), normal(2, 8, seed=1), indices([1, 0]))


def test_ranks_sum_in_the_working_precision_and_leave_the_residual_stream_whole(gpu):
    sent, ops = [], CudaOps(gpu, "float16")
    group = SimpleNamespace(rank=1, size=2, all_reduce=lambda x: sent.append(x.mul_(2).dtype))
    weight = SplitByInputs(ops.load_matrix([InMemory(np.eye(3, dtype=np.float32))]))
    x, residual = normal(2, 3), np.full((2, 3), 100_001, np.float32)
    found = run(
        sharded(ops, group), lambda ops, x, r: ops.linear(x, weight, residual=r), x, residual
    )
    assert sent == [torch.float16]
    np.testing.assert_array_equal(found, 2 * x + residual)


def test_row_moves_and_the_soft_cap(cuda):
    def move(ops, ids, picks, rows, values):
        x = ops.embed(ops.load_matrix([InMemory(normal(20, 12))]), ids, 59.75)
        gathered = ops.gather_rows(ops.split(x, [3, 7, 2])[1], picks)
        ops.scatter_rows(gathered, rows, values)
        return ops.soft_cap(ops.join(ops.split(gathered, [5, 1, 15])[::-1]), 30)

    picks = indices(np.random.default_rng(0).integers(0, 11, (35, 3)))
    assert_matches(cuda, move, indices(range(19, 8, -1)), picks, indices([34, 0]), normal(2, 21))


def angles(ops, head_dim, axes, positions):
    owners = np.arange(head_dim // 2) % axes == np.arange(axes)[:, None]
    frequencies = (owners * 1e4 ** -np.linspace(0, 1, head_dim // 2)).astype(np.float32)
    places = indices([[p + 7 * axis for axis in range(axes)] for p in positions])
    return ops.rotary_angles(ops.tensor(places), ops.tensor(frequencies))


@pytest.mark.parametrize(("head_dim", "heads", "axes"), [(2, 1, 1), (72, 9, 2), (256, 3, 3)])
def test_rotary(cuda, head_dim, heads, axes):
    def rotate(ops, x):
        own = ops.split(x, [5, heads * head_dim])[1]
        return ops.rotary(own, angles(ops, head_dim, axes, [0, 1, 18, 8191]))

    assert_matches(cuda, rotate, normal(4, 5 + heads * head_dim), tolerance=rounding(cuda))


@pytest.mark.parametrize(("head_dim", "distance"), [(52, 0), (20, 1), (28, 1), (20, 5)])
def test_rotary_on_part_of_a_head_or_in_other_pairs(cuda, head_dim, distance):
    def turn(ops, x, angles):
        return ops.rotary(x, angles, head_dim, distance)

    assert_matches(cuda, turn, normal(3, 3 * head_dim), normal(3, 20), tolerance=rounding(cuda))


@pytest.mark.parametrize(("heads", "kv_heads", "axes", "turned"), [(6, 2, 1, 8), (10, 10, 3, 20)])
def test_keys_are_turned_on_their_way_into_the_cache(cuda, stand_in, heads, kv_heads, axes, turned):
    def attend(ops, qkv):
        cache = ops.new_kv_cache(KVShape(1, kv_heads, 20), 3)
        cache.zero_()
        table, blocks = indices([(0, 4, 18, 0), (4, 1, 1, 2)]), indices([2, 0, 1])
        turns = angles(ops, turned, axes, [14, 15, 16, 17, 900])
        q, k, v = ops.split(qkv, [heads * 20, kv_heads * 20, kv_heads * 20])
        q, k = ops.rotary(q, turns, 20), ops.rotary(k, turns, 20)
        pages = Paging(cache, ops.tensor(table), ops.tensor(blocks))
        out = ops.paged_attention(q, k, v, pages, 0, Scoring(0.2))
        return torch.cat([out.flatten(), cache.flatten()])

    assert_matches(
        cuda, attend, normal(5, (heads + 2 * kv_heads) * 20), tolerance=rounding(cuda, 3)
    )
    assert not (stand_in and stand_in.launches["_rotary"])


@pytest.mark.parametrize(
    ("head_dim", "lengths"), [(18, [1]), (64, [5, 16, 1, 47]), (72, [3, 67]), (80, [65, 2])]
)
def test_ragged_attention(cuda, head_dim, lengths):
    def attend(ops, qkv):
        q, k, v = ops.split(qkv, [2 * head_dim] * 3)
        return ops.ragged_attention(q, k, v, lengths, head_dim, head_dim**-0.5)

    assert_matches(cuda, attend, normal(sum(lengths), 6 * head_dim), tolerance=rounding(cuda, 2))


def test_cross_attention(cuda):
    def attend(ops, q, k, v):
        return ops.cross_attention(q, k, v, 128, 128**-0.5)

    inputs = normal(19, 256), normal(131, 256, seed=1), normal(131, 256, seed=2)
    assert_matches(cuda, attend, *inputs, tolerance=rounding(cuda, 2))


@pytest.mark.parametrize(
    ("shape", "scoring"),
    [
        ((1, 1, 3), {}),
        ((3, 1, 64), {"window": 1}),
        ((2, 2, 80), {"window": 9, "cap": 1.5}),
        ((7, 1, 96), {"window": 62}),
        ((4, 1, 128), {"cap": 0.7}),
        ((2, 1, 256), {}),
        ((2, 1, 512), {}),
        ((20, 1, 8), {}),
    ],
)
def test_paged_attention(cuda, shape, scoring):
    """A chunk that crosses a tile of keys, beside a decode and a first token."""
    assert_attends(cuda, shape, [(10, 69), (1, 17), (3, 3)], **scoring)


@pytest.mark.parametrize(("programs", "scoring"), [(1, {}), (5, {}), (12, {"window": 150})])
def test_a_long_decode_splits_its_keys(cuda, stand_in, programs, scoring):
    cuda.gpu.programs = programs
    assert_attends(cuda, (4, 1, 64), [(1, 267)], **scoring)
    assert not stand_in or stand_in.launches["_merge"] == (programs > 1)


def test_sequences_are_searched_a_few_at_a_time(cuda, stand_in, monkeypatch):
    if stand_in:  # Which is slow. A compiled kernel refuses such a change.
        monkeypatch.setattr(paging, "SEARCHED_AT_ONCE", tl.constexpr(2))
    count = 2 * paging.SEARCHED_AT_ONCE.value + 1
    assert_attends(cuda, (2, 1, 4), [(1 + i % 2, 2 + i) for i in range(count)])


def assert_attends(cuda, shape, sequences, **scoring):
    """Each sequence has so many new rows, and that length with them. Unused slots hold NaN."""
    (heads, kv_heads, size), (rows, lengths) = shape, np.array(sequences).T
    each, widths = max(lengths) // 16 + 1, [heads * size, kv_heads * size, kv_heads * size]
    blocks = np.random.default_rng(0).permutation(each * len(rows)).reshape(-1, each)
    table = np.stack([rows.cumsum() - rows, rows, lengths, each * np.arange(len(rows))], axis=1)
    stored = normal(2, 2, blocks.size * 16, kv_heads, size)
    slots = (blocks[:, :, None] * 16 + np.arange(16)).reshape(len(rows), -1)
    stored[:, :, slots[np.arange(each * 16) >= (lengths - rows)[:, None]]] = np.nan

    def attend(ops, qkv):
        cache = ops.new_kv_cache(KVShape(2, kv_heads, size), blocks.size).copy_(ops.tensor(stored))
        pages = Paging(cache, ops.tensor(indices(table)), ops.tensor(indices(blocks.ravel())))
        out = ops.paged_attention(*ops.split(qkv, widths), pages, 1, Scoring(size**-0.5, **scoring))
        assert out.isfinite().all()
        return torch.cat([out.flatten(), cache.flatten()])

    assert_matches(cuda, attend, normal(sum(rows), sum(widths)), tolerance=rounding(cuda, 2))


@pytest.mark.parametrize("programs", [1, 16])
@pytest.mark.parametrize("window", [0, 30])
def test_attention_with_lookahead_sinks_and_a_shared_cache(cuda, programs, window):
    lookahead, cuda.gpu.programs = np.zeros((71, 1), np.int32), programs
    lookahead[20:68, 0] = np.arange(48)[::-1]  # The run crosses tiles of queries and of keys.

    def attend(ops, q, k, v, ahead, sinks):
        wide = ops.new_kv_cache(KVShape(1, 2, 48), 6)
        sequences = ops.tensor(indices([[0, 70, 70, 0], [70, 1, 1, 5]]))
        cache, scoring = ops.reshape_kv_cache(wide, KVShape(3, 2, 16)), Scoring(0.3, 0, window)
        pages = Paging(cache, sequences, ops.tensor(indices(range(6))))
        first = ops.paged_attention(q, k, v, pages, 2, scoring, ahead)
        ops.paged_attention(q, v, k, pages, 1, scoring)
        return ops.join([first, ops.paged_attention(q, None, None, pages, 2, scoring, None, sinks)])

    inputs = normal(71, 64), normal(71, 32), normal(71, 32, seed=1), lookahead, normal(4, scale=3)
    assert_matches(cuda, attend, *inputs, tolerance=rounding(cuda, 2))


def test_a_prompt_gets_large_tiles_however_its_step_is_padded(gpu, stand_in):
    if not stand_in:
        pytest.skip("only the stand-in tells what was launched")
    ops, table = CudaOps(gpu, "float16"), np.zeros((40, 4), np.int32)
    table[0] = 0, 40, 40, 0
    tables = ops.tensor(table), ops.tensor(indices(range(3)))
    pages, x = Paging(ops.new_kv_cache(KVShape(1, 1, 16), 3), *tables), ops.tensor(normal(40, 16))
    assert ops.paged_attention(x, x, x, pages, 0, Scoring(1)).isfinite().all()
    assert any({("IS_SHORT", False), ("QUERIES", 64)} <= {*each} for each in stand_in.variants)


@pytest.mark.parametrize(
    ("frames", "patching"),
    [
        (None, Patching(4, blank_rows=1)),
        (None, Patching(5, 2)),
        (4, Patching(4, 2)),
        (None, Patching(3, is_channels_last=True)),
    ],
)
def test_patches(gpu, frames, patching):
    pixels = np.random.default_rng(0).integers(
        0, 256, (*[frames] * bool(frames), 9, 14, 3), np.uint8
    )
    view = View(pixels, Normalization(1 / 255, (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)))
    assert_matches(CudaOps(gpu, "float32"), lambda ops: ops.patches(view, patching))
