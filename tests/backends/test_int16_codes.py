"""Quantized weights that are decoded to int16 as they are multiplied, and experts in int16."""

import numpy as np
import pytest

from foveal.backends.native import NativeOps, _kernels, open_device
from foveal.backends.ops import Routing
from foveal.backends.torch import TorchOps
from foveal.utils.arrays import round_to_bfloat16
from support.helpers import InMemory
from support.ops import normal, run
from support.quantized_matrices import SCHEMES, Bytes, Nibbles, RandomCodes


@pytest.fixture
def ops(isa):
    if not open_device(1).has_int16:
        pytest.skip("this instruction set multiplies bf16 weights as they are")
    return NativeOps(open_device(2), "bfloat16")


def product(ops, x, part):
    matrix = ops.load_matrix([part], rounding="int16" if ops.has_int16 else None)
    assert not ops.has_int16 or isinstance(matrix.segments[0].weights, _kernels.Int16)
    return run(ops, lambda ops, x: ops.linear(x, matrix), x.astype(np.float32))


@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_errs_less_than_bf16_inputs_with_the_same_bits_in_any_batch(ops, name):
    part, x = RandomCodes(name, 37, 1280), np.random.default_rng(0).standard_normal((50, 1280))
    exact, rounded = (product(TorchOps("float32"), own, part) for own in (x, round_to_bfloat16(x)))
    whole = product(ops, x, part)
    assert (whole - exact).std() < 0.5 * (rounded - exact).std()
    for rows in (1, 2, 3, 4, 5, 8, 9, 25):
        np.testing.assert_array_equal(product(ops, x[-rows:], part), whole[-rows:])


@pytest.mark.parametrize("inputs", [16, 80, 512, 1040])
@pytest.mark.parametrize("rows", [4, 20])
def test_rows_that_are_parallel_to_the_weights_do_not_overflow(ops, inputs, rows):
    part = Bytes((4, inputs))
    part.codes[0], part.codes[1], part.codes[2, 1:] = -128, 127, 0
    weights = part.codes * part.scales
    for sign in (1, -1):
        found = product(ops, sign * np.tile(weights, (rows // 4, 1)), part).diagonal()
        np.testing.assert_allclose(found, sign * np.square(weights).sum(1), rtol=1e-3)


def test_a_scale_of_zero_gives_zeros_and_one_that_is_not_finite_spoils_its_own_output(ops):
    part = Nibbles((4, 128), 64)
    part.scales[:2], part.scales[2], part.scales[5] = 0, np.nan, np.inf
    found = product(ops, normal(3, 128), part)
    assert not found[:, 0].any() and (np.isfinite(found) == [True, False, False, True]).all()


@pytest.mark.parametrize("make", [lambda *how: InMemory(normal(*how[0], seed=how[1])), Bytes])
def test_experts_match_the_reference_with_the_same_bits_in_any_company(ops, make):
    def mix(ops, x, logits):
        rounding = "int16" if ops.has_int16 else None
        ups = [[make((48, 80), 2 * e + half) for half in range(2)] for e in range(4)]
        ups = [ops.load_matrix(parts, None, True, rounding) for parts in ups]
        downs = [ops.load_matrix([make((80, 48), e)], rounding=rounding) for e in range(4)]
        experts = ops.load_experts(ups, downs, np.ones(4, np.float32))
        return ops.experts(x, logits, experts, Routing(2), "silu")

    x, logits = normal(70, 80), normal(70, 4)
    whole, exact = run(ops, mix, x, logits), run(TorchOps("float32"), mix, x, logits)
    assert (whole - exact).std() < 1e-3 * exact.std()
    for rows in (1, 5):
        np.testing.assert_array_equal(run(ops, mix, x[:rows], logits[:rows]), whole[:rows])
