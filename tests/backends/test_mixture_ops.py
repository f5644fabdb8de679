"""The ops of sparse, recurrent and two-way layers, against the reference back end."""

from functools import partial

import numpy as np
import pytest

from foveal.backends.backend import KVShape
from foveal.backends.native import NativeOps, open_device
from foveal.backends.ops import Paging, Routing, Scoring, StateShape
from foveal.backends.torch import TorchOps
from support.helpers import InMemory
from support.ops import assert_matches, indices, normal, run

WIDTH, INNER = 70, 37


def load_experts(ops, count, bias=True):
    def matrix(seed, *shape, parts=1):
        values = [normal(*shape, seed=seed + part, scale=0.3) for part in range(parts)]
        biases = normal(parts * shape[0], seed=seed) if bias else None
        return ops.load_matrix([*map(InMemory, values)], biases, gated=parts == 2)

    ups = [matrix(2 * e, INNER, WIDTH, parts=2) for e in range(count)]
    downs = [matrix(e, WIDTH, INNER) for e in range(count)]
    return ops.load_experts(ups, downs, 1 + normal(count, scale=0.2))


@pytest.mark.parametrize("rows", [1, 5, 300])
@pytest.mark.parametrize(
    ("routing", "activation"),
    [(Routing(2), "clamped_swiglu"), (Routing(3, False), "silu"), (Routing(5), "gelu_tanh")],
)
def test_experts(isa, rows, routing, activation):
    def mix(ops, x, logits, residual):
        return ops.experts(x, logits, load_experts(ops, 5), routing, activation, residual)

    logits = normal(rows, 5)
    logits[0] = 1  # A tie goes to the lower numbers.
    arrays = normal(rows, WIDTH, scale=2), logits, normal(rows, WIDTH, seed=1)
    assert_matches(NativeOps(open_device(2), "float32"), mix, *arrays, tolerance=1e-4)


def route_by_sigmoid(renormalizes, ops, x, logits):
    routing = Routing(2, renormalizes, sigmoid_bias=ops.tensor(normal(5, scale=0.3, seed=3)))
    return ops.experts(x, logits, load_experts(ops, 5), routing, "silu")


@pytest.mark.parametrize("renormalizes", [False, True])
def test_experts_that_sigmoids_weigh(isa, renormalizes):
    mix, ops = partial(route_by_sigmoid, renormalizes), NativeOps(open_device(2), "float32")
    assert_matches(ops, mix, normal(40, WIDTH), normal(40, 5), tolerance=1e-4)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_a_row_s_experts_give_the_same_bits_in_any_company(native, threads):
    def mix(ops, x, logits):
        return ops.experts(x, logits, load_experts(ops, 4, bias=False), Routing(3), "silu")

    x, logits = normal(150, WIDTH), normal(150, 4)
    logits[7] = np.nan  # A broken row harms no other.
    together = run(NativeOps(open_device(threads), native.precision), mix, x, logits)
    for row in (0, 8, 149):
        np.testing.assert_array_equal(run(native, mix, x[[row]], logits[[row]])[0], together[row])


def scale_by_runs(ops, x, factor):
    return ops.elementwise(x, factor=factor, residual=x)


FACTOR_SHAPES = [(19, 3), (1, 3), (1, 57), (1, 1)]


@pytest.mark.parametrize("shape", FACTOR_SHAPES)
def test_a_factor_may_be_one_row_or_have_a_column_for_each_run(native, shape):
    x, factor = normal(19, 57), normal(*shape, seed=1)
    expected = x * factor.repeat(57 // shape[1], axis=1) + x
    for ops in (native, TorchOps("float32")):
        np.testing.assert_allclose(run(ops, scale_by_runs, x, factor), expected, 0, 1e-6)
    with pytest.raises(ValueError, match="the factor does not match"):
        run(native, scale_by_runs, x, normal(19, 2))


@pytest.mark.parametrize("activation", ["none", "sigmoid", "silu", "gelu"])
@pytest.mark.parametrize("factor_width", [1, 37])
def test_elementwise(native, activation, factor_width):
    def compute(ops, x, factor, residual):
        return ops.elementwise(x, activation, factor, 0.7, residual, bounds=(-1.5, 2))

    assert_matches(
        native,
        compute,
        normal(19, 37, scale=3),
        normal(19, factor_width, seed=1),
        normal(19, 37, seed=2),
    )


@pytest.mark.parametrize(("head_dim", "distance"), [(52, 0), (20, 1), (28, 1), (20, 5)])
def test_rotary_on_part_of_a_head_or_in_other_pairs(native, head_dim, distance):
    def turn(ops, x, angles):
        return ops.rotary(x, angles, head_dim, distance)

    assert_matches(native, turn, normal(19, 3 * head_dim), normal(19, 20))


def test_rows_can_be_interleaved_and_added(native):
    def compute(ops, x, groups, rows, values):
        x = ops.gather_rows(x, groups, interleaves=True)
        ops.scatter_rows(x, rows, values, adds=True)
        return x

    arrays = normal(5, 3), indices([[4, 0], [1, 1], [2, 3]]), indices([2, 0]), normal(2, 6)
    assert_matches(native, compute, *arrays, tolerance=0)
    assert run(native, compute, *arrays)[1].tolist() == arrays[0][1].repeat(2).tolist()


@pytest.mark.parametrize("window", [0, 30])
def test_attention_with_lookahead_sinks_and_a_shared_cache(isa, window):
    lookahead = np.zeros((300, 1), np.int32)
    lookahead[200:290, 0] = np.arange(90)[::-1]  # The run crosses the end of a partition.

    def attend(ops, q, k, v, ahead, sinks):
        wide = ops.new_kv_cache(KVShape(1, 2, 48), 19)
        tables = ops.tensor(indices([[0, 300, 300, 0]])), ops.tensor(indices(range(19)))
        paging, scoring = (
            Paging(ops.reshape_kv_cache(wide, KVShape(3, 2, 16)), *tables),
            Scoring(0.3, 0, window),
        )
        first = ops.paged_attention(q, k, v, paging, 2, scoring, ahead)
        ops.paged_attention(q, v, k, paging, 1, scoring)
        return ops.paged_attention(first, None, None, paging, 2, scoring, sinks=sinks)

    arrays = (
        normal(300, 96),
        normal(300, 32),
        normal(300, 32, seed=1),
        lookahead,
        normal(6, scale=3),
    )
    assert_matches(NativeOps(open_device(2), "float32"), attend, *arrays)


@pytest.mark.parametrize("ahead", [[0, 0, 1], [2, 0, 0], [-1, 0, 0]])
def test_a_lookahead_beyond_its_sequence_or_its_neighbour_s_is_refused(native, ahead):
    tables = native.tensor(indices([[0, 3, 3, 0]])), native.tensor(indices([0]))
    paging, x = (
        Paging(native.new_kv_cache(KVShape(1, 1, 4), 1), *tables),
        native.tensor(normal(3, 4)),
    )
    with pytest.raises(ValueError, match="too far ahead"):
        native.paged_attention(
            x, x, x, paging, 0, Scoring(1), native.tensor(indices(ahead)[:, None])
        )


SHAPE = StateShape(layers=2, taps=4, channels=2 * 24 + 6 * 35, heads=6, key_dim=12, value_dim=35)
TOKENS = normal(77, SHAPE.channels + 12)


def recur(ops, states, rows, parts):
    """Each part is a sequence's rows, the slot that it starts from, and those to save, by row."""
    counts, slots = [count for count, *_ in parts], np.zeros((len(rows), 2), np.int32)
    starts = np.cumsum([0, *counts])
    for start, (_, source, saves) in zip(starts, parts, strict=False):
        slots[start, 0] = source
        slots[start + indices([*saves]), 1] = [*saves.values()]
    table = indices([[start, count, 0, 0] for start, count in zip(starts, counts, strict=False)])
    paging = Paging(states, ops.tensor(table), ops.tensor(slots))
    x, a, b = ops.split(ops.tensor(rows), [SHAPE.channels, 6, 6])
    x = ops.causal_conv(x, ops.tensor(normal(4, SHAPE.channels, scale=0.2)), True, paging, 1)
    q, k, v = ops.split(x, [24, 24, 6 * 35])
    gates = ops.tensor(np.abs(normal(6, scale=0.1))), ops.tensor(normal(6))
    return ops.delta_rule(q, k, v, a, b, *gates, paging, 1)


def test_the_delta_rule(native):
    def two_steps(ops):
        states = ops.new_states(SHAPE, 4)
        recur(ops, states, TOKENS, [(70, 0, {40: 1, 69: 2}), (7, 0, {1: 3})])
        return recur(ops, states, TOKENS[::-1].copy(), [(1, 2, {}), (36, 1, {}), (40, 3, {})])

    assert_matches(native, two_steps)


@pytest.mark.parametrize(("threads", "cuts"), [(1, [1] * 77), (3, [2, 33, 42]), (64, [32, 45])])
def test_the_delta_rule_gives_the_same_bits_however_it_is_cut(native, threads, cuts):
    whole = native.to_numpy(recur(native, native.new_states(SHAPE, 1), TOKENS, [(77, 0, {})]))
    ops, source = NativeOps(open_device(threads), native.precision), 0
    states, edges = ops.new_states(SHAPE, 3), np.cumsum(cuts)[:-1]
    for rows, expected in zip(np.split(TOKENS, edges), np.split(whole, edges), strict=True):
        part = len(rows), source, {len(rows) - 1: (source := source % 2 + 1)}
        np.testing.assert_array_equal(ops.to_numpy(recur(ops, states, rows, [part])), expected)


def test_a_slot_that_does_not_exist_is_refused(native):
    with pytest.raises(ValueError, match="out of range"):
        recur(native, native.new_states(SHAPE, 2), TOKENS, [(77, 0, {5: 2})])


@pytest.mark.parametrize(("rows", "head_dim", "window"), [(1, 8, 3), (5, 8, 12), (70, 128, 12)])
def test_local_attention(native, rows, head_dim, window):
    def attend(ops, qkv, relative_keys):
        return ops.local_attention(*ops.split(qkv, [3 * head_dim] * 3), relative_keys, head_dim, 5)

    arrays = normal(rows, 9 * head_dim, scale=0.5), normal(window, 3 * head_dim, seed=1)
    assert_matches(native, attend, *arrays, tolerance=1e-4)


@pytest.mark.parametrize(
    ("kv_type", "error"), [(np.float32, 0), (np.uint16, 0.02), (np.int8, 0.02)]
)
def test_stored_keys_are_read_back(kv_type, error):
    ops, blocks, keys = NativeOps(open_device(1), "float32"), indices([3, 0, 2]), normal(40, 60)
    ops.kv_type = kv_type
    cache = ops.new_kv_cache(KVShape(2, 3, 20), 4)
    paging = Paging(cache, ops.tensor(indices([(0, 40, 40, 0)])), ops.tensor(blocks))
    ops.store_kv(ops.tensor(keys), ops.tensor(-keys), paging, 1)
    np.testing.assert_allclose(ops.read_keys(cache, 1, blocks)[:40].reshape(40, 60), keys, 0, error)
