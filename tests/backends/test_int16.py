"""Linear layers in 16-bit integers, which are the default on Zen, and on x86 without BF16."""

import numpy as np
import pytest

from foveal.backends.native import NativeOps, _kernels, open_device
from foveal.utils.arrays import to_float32
from support.helpers import InMemory
from support.ops import normal


@pytest.fixture
def ops(isa):
    if not open_device(1).has_int16:
        pytest.skip("this instruction set multiplies bf16 weights as they are")
    return NativeOps(open_device(2), "bfloat16")


def in_bf16(values):
    return to_float32(
        ((values.astype(np.float32).view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    )


def load(ops, *weights, **how):
    matrix = ops.load_matrix([*map(InMemory, weights)], rounding="int16", **how)
    assert isinstance(matrix.segments[0].weights, _kernels.Int16)
    return matrix


def product(ops, x, matrix, *more):
    return ops.to_numpy(ops.linear(ops.tensor(x.astype(np.float32)), matrix, *more))


@pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (37, 107), (48, 512), (100, 1703), (20, 9001)]
)
def test_the_error_is_under_that_of_rounding_the_inputs_to_bf16(ops, outputs, inputs):
    random = np.random.default_rng(0)
    weights = in_bf16(normal(outputs, inputs) * 2.0 ** random.integers(-20, 20, (outputs, 1)))
    x = (normal(61, inputs) * 2.0 ** random.integers(-20, 20, (61, 1))).astype(np.float32)
    x[::2, 0] *= 300  # Models have such channels.
    exact, sizes = (
        x.astype(float) @ weights.T,
        np.outer(*(np.linalg.norm(m, axis=1) for m in (x, weights))),
    )
    ours, theirs = product(ops, x, load(ops, weights)), in_bf16(x).astype(float) @ weights.T
    assert np.std((ours - exact) / sizes) < 0.5 * np.std((theirs - exact) / sizes)


@pytest.mark.parametrize("inputs", [2, 5, 512, 1024])
def test_parallel_vectors_do_not_overflow(ops, inputs):
    spike = np.eye(1, inputs)[0]
    weights = in_bf16(np.stack([np.ones(inputs), spike, normal(inputs), spike + 0.07]))
    for sign in (1, -1):
        found = product(ops, sign * weights, load(ops, weights)).diagonal()
        np.testing.assert_allclose(found, sign * np.square(weights).sum(1), rtol=1e-3)


@pytest.mark.parametrize("first", range(6))
@pytest.mark.parametrize("signs", [(1, 1), (-1, -1), (1, -1)])
def test_an_input_plus_a_weight_does_not_overflow(ops, first, signs):
    """Winograd's rule adds each input to a neighbour's weight."""
    x, weights = np.zeros((2, 6, 12))
    x[:, first], x[:, 11] = signs[0], 0.01
    weights[:, :6], weights[:, 11] = signs[1] * np.eye(6), 1 / 64
    np.testing.assert_allclose(
        product(ops, x, load(ops, in_bf16(weights))), x @ weights.T, atol=2e-4
    )


def test_every_depth_is_summed_whole(ops):
    for inputs in [*range(1, 200), *range(505, 530), 1021]:
        weights, x = in_bf16(normal(17, inputs)), normal(3, inputs) + 1
        found = product(ops, x, load(ops, weights))
        np.testing.assert_allclose(found, x @ weights.T, atol=2e-3 * inputs**0.5)


def test_a_row_has_the_same_bits_in_any_batch(ops):
    matrix, x = load(ops, normal(40, 1203), normal(40, 1203) * 2, gated=True), normal(130, 1203)
    whole = product(ops, x, matrix, "silu")
    for rows in (1, 2, 3, 7, 18, 19, 49):
        np.testing.assert_array_equal(product(ops, x[-rows:], matrix, "silu"), whole[-rows:])


def test_zeros_stay_zeros_and_what_is_not_finite_spoils_only_its_own_outputs(ops):
    weights, x = normal(5, 40).copy(), normal(5, 40).copy()
    for values in (weights, x):
        values[0], values[1, 3], values[2, 39], values[3] = 0, np.nan, np.inf, 1e-30
    found, fine = product(ops, x, load(ops, weights)), np.array([True, False, False, True, True])
    np.testing.assert_array_equal(np.isfinite(found), np.outer(fine, fine))
    assert found[0, 4] == found[4, 0] == 0 and abs(found[3, 4]) < 1e-18


def test_a_plug_in_may_still_read_its_rows(ops):
    weights, ids = in_bf16(normal(37, 1203)), np.array([36, 0, 17], np.int32)
    rows = ops.to_numpy(ops.embed(load(ops, weights), ops.tensor(ids)))
    np.testing.assert_allclose(rows, weights[ids], atol=2e-4 * weights.std())
