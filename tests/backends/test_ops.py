"""Every native op against its PyTorch reference, on every instruction set."""

import itertools

import numpy as np
import pytest
import torch

from foveal.backends.backend import KVShape
from foveal.backends.native import NativeOps, _kernels, open_device
from foveal.backends.ops import BLOCK_TOKENS, Paging, Scoring
from foveal.backends.torch import TorchOps
from support.helpers import InMemory
from support.ops import assert_matches, indices, multiplies_bf16, normal, run

ACTIVATIONS = ["none", "silu", "gelu", "gelu_tanh", "quick_gelu"]


def attention_tolerance(native):
    """Pair instructions take softmax weights in bf16, each off by up to 2^-8 of itself."""
    return 2**-8 if multiplies_bf16(native) else 2e-5


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        *((rows, 33, 150) for rows in range(1, 15)),
        (1, 1, 1),
        (1, 576, 1601),
        (3, 2501, 17),
        (50, 1027, 64),
        (211, 70, 900),
    ],
)
def test_linear(native, rows, inputs, outputs):
    weight = InMemory(normal(outputs, inputs, scale=inputs**-0.5))
    assert_matches(
        native,
        lambda ops, x: ops.linear(x, ops.load_matrix([weight])),
        normal(rows, inputs, seed=1),
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_linear_with_its_epilogue(native, activation, gated, biased):
    parts = [InMemory(normal(403, 45, seed=seed, scale=0.2)) for seed in range(2)]
    bias = normal(806) if biased else None

    def layer(ops, x, residual):
        return ops.linear(x, ops.load_matrix(parts, bias, gated), activation, residual)

    assert_matches(native, layer, normal(9, 45), normal(9, 403 if gated else 806))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(native, activation):
    identity = InMemory(np.ones((1, 1), np.float32))
    sizes = torch.logspace(-6, 9, 300).bfloat16().float().numpy()
    x = np.concatenate([-sizes, [0], sizes], dtype=np.float32)[:, None]
    assert_matches(
        native,
        lambda ops, x: ops.linear(x, ops.load_matrix([identity]), activation),
        x,
        tolerance=1e-6,
    )


def test_linear_rounds_its_input_only_where_the_hardware_multiplies_bf16(native):
    x = np.random.default_rng(0).standard_normal((3, 37), np.float32)
    identity = InMemory(np.eye(37, dtype=np.float32))
    expected = torch.from_numpy(x).bfloat16().float().numpy() if multiplies_bf16(native) else x
    actual = run(native, lambda ops, x: ops.linear(x, ops.load_matrix([identity])), x)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float32"])
def test_embed_returns_every_stored_value(native, stored):
    patterns = np.arange(65536, dtype=np.uint16)
    values = {
        "bfloat16": patterns,
        "float16": patterns.view(np.float16),
        "float32": np.random.default_rng(0).standard_normal(65536, np.float32),
    }[stored]
    table = InMemory(np.resize(values, (1772, 37)))

    def lookup(ops, ids):
        return ops.embed(ops.load_matrix([table]), ids)

    assert_matches(native, lookup, indices(range(1772))[::-1], tolerance=0)


def test_embed_scales(native):
    table = InMemory(normal(20, 37))
    assert_matches(
        native,
        lambda ops, ids: ops.embed(ops.load_matrix([table]), ids, 59.75),
        indices([19, 0]),
        tolerance=0,
    )


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (3, 15), (40, 70), (17, 1153)])
def test_norms(native, rows, width):
    x, weight, bias = normal(rows, width) + 3, normal(width, seed=1), normal(width, seed=2)
    assert_matches(native, lambda ops, x, w: ops.rms_norm(x, w, 1e-2), x, weight)
    assert_matches(native, lambda ops, x, w, b: ops.layer_norm(x, w, b, 1e-2), x, weight, bias)
    added = normal(rows, width, seed=3)
    assert_matches(native, lambda ops, x, w, r: ops.rms_norm(x, w, 1e-2, r), x, weight, added)
    assert_matches(native, lambda ops, x, w, r: ops.layer_norm(x, w, w, 1e-2, r), x, weight, added)
    heads = np.hstack([x, 3 * added, x - 9])
    assert_matches(native, lambda ops, x, w: ops.rms_norm(x, w, 1e-2), heads, weight)


def test_soft_cap_over_its_whole_range(native):
    sizes = np.geomspace(1e-6, 1e30, 501, dtype=np.float32)
    x = np.stack([sizes, -sizes, 0 * sizes, np.full_like(sizes, np.nan)])
    assert_matches(native, lambda ops, x: ops.soft_cap(x, 30), x, tolerance=1e-5)


@pytest.mark.parametrize("head_dim", [2, 20, 64, 72, 256])
@pytest.mark.parametrize("axes", [1, 3])
def test_rotary(native, head_dim, axes):
    owners = np.arange(head_dim // 2) % axes == np.arange(axes)[:, None]
    frequencies = (owners * 1e4 ** -np.linspace(0, 1, head_dim // 2)).astype(np.float32)
    positions = indices([[p + 7 * a for a in range(axes)] for p in [*range(19), 8191, 131_071]])

    def rotate(ops, x, positions, frequencies):
        return ops.rotary(x, ops.rotary_angles(positions, frequencies))

    assert_matches(native, rotate, normal(21, 3 * head_dim), positions, frequencies)


def test_row_moves(native):
    def move(ops, x, picks, rows, values):
        gathered = ops.gather_rows(ops.split(x, [3, 7, 2])[1], picks)
        ops.scatter_rows(gathered, rows, values)
        return ops.join(ops.split(gathered, [5, 1, 15])[::-1])

    picks = indices(np.random.default_rng(0).integers(0, 11, (35, 3)))
    assert_matches(
        native, move, normal(11, 12), picks, indices([34, 0]), normal(2, 21), tolerance=0
    )


@pytest.mark.parametrize("head_dim", [18, 64, 72, 80])
@pytest.mark.parametrize("lengths", [[1], [5, 16, 1, 47], [257, 530]])
def test_ragged_attention(native, head_dim, lengths):
    def attend(ops, qkv):
        q, k, v = ops.split(qkv, [2 * head_dim] * 3)
        return ops.ragged_attention(q, k, v, lengths, head_dim, head_dim**-0.5)

    qkv = normal(sum(lengths), 6 * head_dim)
    assert_matches(native, attend, qkv, tolerance=attention_tolerance(native))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (96, 5), (64, 1036)])
def test_cross_attention(native, queries, keys):
    def attend(ops, q, k, v):
        return ops.cross_attention(q, k, v, 128, 128**-0.5)

    inputs = normal(queries, 256), normal(keys, 256, seed=1), normal(keys, 256, seed=2)
    assert_matches(native, attend, *inputs, tolerance=attention_tolerance(native))


def paged_steps(ops, heads, kv_heads, head_dim, steps, poison=False, rounds=False, **scoring):
    """Each step lists the new tokens of each sequence. Returns each sequence's output rows."""
    totals = np.sum(steps, axis=0)
    per_sequence = -(-max(totals) // BLOCK_TOKENS)
    block_ids = indices(np.random.default_rng(0).permutation(per_sequence * len(totals)))
    cache = ops.new_kv_cache(KVShape(2, kv_heads, head_dim), len(block_ids))
    if poison:
        cache.layers[1][:] = (
            -1 if ops.kv_type is np.int8 else 0x7FC0 if ops.precision == "bfloat16" else np.nan
        )
    widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    inputs = [normal(total, sum(widths), seed=i) for i, total in enumerate(totals)]
    for own in (each[:, widths[0] :] for each in inputs if rounds):
        steps_of = (
            abs(own).reshape(len(own), -1, head_dim).max(axis=2).repeat(head_dim, axis=1) / 127
        )
        own[:] = np.rint(own / steps_of) * steps_of
    outputs = [[] for _ in totals]
    for counts, ends in zip(steps, np.cumsum(steps, axis=0), strict=True):
        live = np.flatnonzero(counts)
        starts = np.cumsum(counts) - counts
        table = indices([(starts[i], counts[i], ends[i], i * per_sequence) for i in live])
        qkv = np.concatenate([inputs[i][ends[i] - counts[i] : ends[i]] for i in live])
        paging = Paging(cache, ops.tensor(table), ops.tensor(block_ids))
        q, k, v = ops.split(ops.tensor(qkv), widths)
        out = ops.paged_attention(q, k, v, paging, 1, Scoring(head_dim**-0.5, **scoring))
        for i in live:
            outputs[i].append(ops.to_numpy(out)[starts[i] : starts[i] + counts[i]])
    return np.concatenate(list(itertools.chain(*outputs)))


SHAPES = [(1, 1, 2), (9, 3, 64), (4, 4, 80), (7, 1, 96), (4, 2, 128), (2, 1, 256), (64, 1, 20)]
SCORINGS = [{"window": 1}, {"window": 9, "cap": 1.5}, {"window": 257}, {"cap": 0.7}]


@pytest.mark.parametrize(
    ("shape", "scoring"), [*((s, {}) for s in SHAPES), *(((4, 2, 20), s) for s in SCORINGS)]
)
def test_paged_attention(native, shape, scoring):
    steps = [(255, 3, 0), (1, 1, 17), (1, 0, 0), (270, 1, 1), (1, 12, 1), (1, 0, 0)]
    expected = paged_steps(TorchOps(native.precision), *shape, steps, **scoring)
    tolerance = attention_tolerance(native)
    actual = paged_steps(native, *shape, steps, poison=True, **scoring)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


@pytest.mark.parametrize(
    ("shape", "scoring"), [*((s, {}) for s in SHAPES[1:]), *(((4, 2, 20), s) for s in SCORINGS)]
)
def test_an_8_bit_cache_is_exact_attention_on_rounded_keys_and_values(native, shape, scoring):
    steps = [(255, 3, 0), (1, 1, 17), (1, 0, 0), (270, 1, 1), (1, 12, 1), (1, 0, 0)]
    expected = paged_steps(TorchOps("float32"), *shape, steps, rounds=True, **scoring)
    native.kv_type = np.int8
    actual = paged_steps(native, *shape, steps, poison=True, rounds=True, **scoring)
    np.testing.assert_allclose(actual, expected, 0, 2e-5)
    cut, whole = (
        paged_steps(native, *shape, s, **scoring) for s in (steps, [np.sum(steps, axis=0)])
    )
    np.testing.assert_array_equal(cut, whole)
    assert (
        1e-4 < np.abs(paged_steps(TorchOps("float32"), *shape, steps, **scoring) - cut).max() < 0.05
    )


@pytest.mark.parametrize("scoring", [{}, *SCORINGS[1:3]])
def test_attention_has_the_same_bits_however_it_is_cut_and_shared(native, scoring):
    whole = paged_steps(native, 6, 2, 20, [(600, 40)], **scoring)
    cuts = [[(1, 0)] * 600 + [(0, 40)], [(250, 1), (13, 38), (336, 0), (1, 1)]]
    for threads, steps in itertools.product([1, 2, 5, 64, 192], cuts):
        ops = NativeOps(open_device(threads), native.precision)
        np.testing.assert_array_equal(paged_steps(ops, 6, 2, 20, steps, **scoring), whole)


@pytest.mark.parametrize(("threads", "rows"), [(2, 12), (3, 1), (64, 512), (192, 512)])
def test_attention_s_scratch_is_as_planned_at_any_length(threads, rows):
    length, heads, size = 16_384 if rows > 1 else 131_072, 4, 128
    table, x = indices([(0, rows, length, 0)]), normal(rows, (heads + 2) * size)

    def attend(ops):
        cache = ops.new_kv_cache(KVShape(1, 1, size), 67)
        cache.layers[0][:] = normal(*cache.layers[0].shape)
        paging = Paging(cache, ops.tensor(table), ops.tensor(block_ids))
        q, k, v = ops.split(ops.tensor(x), [heads * size, size, size])
        return ops.to_numpy(ops.paged_attention(q, k, v, paging, 0, Scoring(0.1)))

    # The earlier keys repeat a few blocks, and the new ones have blocks of their own.
    block_ids = indices([*np.arange(length // 16 - 32) % 35, *range(35, 67)])
    ops = NativeOps(open_device(threads), "float32")
    np.testing.assert_array_equal(attend(ops), attend(NativeOps(open_device(1), "float32")))
    assert 0 < ops.device.scratch_bytes <= ops.device.planned_scratch_bytes


def test_linear_has_the_same_bits_for_any_rows_and_threads(native):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((230, 1301), np.float32)
    weight = native.load_matrix([InMemory(normal(131, 1301))] * 2, normal(262), gated=True)
    whole = native.to_numpy(native.linear(native.tensor(x), weight, "silu"))
    for threads, rows in itertools.product([1, 2, 5, 64, 192], [1, 2, 3, 5, 7, 31, 100]):
        ops = NativeOps(open_device(threads), native.precision)
        part = ops.to_numpy(ops.linear(ops.tensor(x[-rows:]), weight, "silu"))
        np.testing.assert_array_equal(part, whole[-rows:])


def test_mistaken_arguments_raise_instead_of_touching_memory():
    ops = NativeOps(open_device(1), "bfloat16")
    matrix, x = ops.load_matrix([InMemory(normal(16, 8))]), ops.tensor(normal(2, 4))
    with pytest.raises(ValueError, match="input's width"):
        ops.linear(x, matrix)
    with pytest.raises(ValueError, match="out of range"):
        ops.embed(matrix, ops.tensor(indices([16])))
    with pytest.raises(ValueError, match="out of range"):
        ops.gather_rows(x, ops.tensor(indices([[-1]])))
    cache = ops.new_kv_cache(KVShape(1, 1, 4), 1)
    for sequence, block, problem in [((0, 2, 2, 0), 1, "range"), ((0, 2, 17, 0), 0, "its blocks")]:
        paging = Paging(cache, ops.tensor(indices([sequence])), ops.tensor(indices([block])))
        with pytest.raises(ValueError, match=problem):
            ops.paged_attention(x, x, x, paging, 0, Scoring(1.0))


def test_python_and_the_kernels_agree_on_the_block_size():
    assert _kernels.BLOCK_TOKENS == BLOCK_TOKENS
