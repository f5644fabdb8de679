"""Products of rotated bytes: linear layers and attention's scores."""

import numpy as np
import pytest

from foveal.backends.native import NativeOps, open_device
from foveal.backends.torch import TorchOps
from support.helpers import InMemory
from support.ops import normal, run


def product(ops, weights, x):
    return run(
        ops, lambda ops, x: ops.linear(x, ops.load_matrix([InMemory(weights)], rounding="int8")), x
    )


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("outputs", "inputs"), [(3, 1), (37, 107), (130, 768), (40, 1152), (33, 3420), (17, 4304)]
)
def test_a_product_is_its_definition_with_the_same_bits_for_any_rows(isa, outputs, inputs):
    weights, x = normal(outputs, inputs), normal(103, inputs, seed=1)
    x[3] = 0
    native = NativeOps(open_device(3), "bfloat16")
    whole = product(native, weights, x)
    # The two round alike, but for the few values that lie on a boundary.
    assert distance(whole, product(TorchOps("float32"), weights, x)) < 1e-3
    assert distance(whole, x @ weights.T) < 0.014  # Two roundings, each to 0.9% of the spread.
    assert not whole[3].any()
    for rows in (1, 2, 5, 7, 20, 33):
        np.testing.assert_array_equal(product(native, weights, x[:rows]), whole[:rows])
    x[1, -1] = np.inf
    spoiled = product(native, weights, x)
    assert not np.isfinite(spoiled[1]).any()
    np.testing.assert_array_equal(np.delete(spoiled, 1, 0), np.delete(whole, 1, 0))


@pytest.mark.parametrize("kind", ["an outlier", "a large mean", "unused inputs"])
def test_awkward_values_cost_no_accuracy(kind):
    weights, x = normal(64, 768), normal(50, 768, seed=1)
    if kind == "an outlier":
        x[:, 5] = 300
    elif kind == "a large mean":
        x += 10
    else:
        weights[:, ::3], x[:, ::3] = 0, 1e6
    found = product(NativeOps(open_device(2), "bfloat16"), weights, x)
    assert distance(found, x @ weights.T) < 0.014


@pytest.mark.parametrize("gated", [False, True])
def test_stacked_parts_with_a_bias_an_activation_and_a_residual(isa, gated):
    parts = [InMemory(normal(41, 200, seed=seed, scale=0.1)) for seed in range(2)]

    def layer(ops, x, residual):
        return ops.linear(x, ops.load_matrix(parts, normal(82), gated, "int8"), "silu", residual)

    arrays = normal(30, 200), normal(30, 41 if gated else 82)
    found, expected = (
        run(ops, layer, *arrays)
        for ops in (NativeOps(open_device(2), "bfloat16"), TorchOps("float32"))
    )
    assert distance(found, expected) < 1e-3


@pytest.mark.parametrize("head_dim", [16, 18, 64, 72, 80, 128])
def test_scores_are_their_definition_whatever_the_keys_share(native, head_dim):
    lengths = [300, 1, 21]
    q, k, v = (normal(sum(lengths), 2 * head_dim, seed=seed) for seed in range(3))
    k += 50 * normal(1, 2 * head_dim)

    def attend(ops, rows=slice(None), lengths=lengths, op="int8_attention"):
        def function(ops, *tensors):
            return getattr(ops, op)(*tensors, lengths, head_dim, head_dim**-0.5)

        return run(ops, function, q[rows], k[rows], v[rows])

    exact, reference = (
        attend(TorchOps("float32"), op="ragged_attention"),
        TorchOps(native.precision),
    )
    found = attend(native)
    assert distance(found, attend(reference)) < 2.5e-3  # The softmax's weights may be in bf16.
    assert 1e-3 < distance(found, exact) < 0.015
    np.testing.assert_array_equal(attend(native, slice(301, None), [21]), found[301:])
