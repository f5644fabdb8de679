"""Experts, adapters and recurrent layers, against the reference."""

from functools import partial

import numpy as np
import pytest
import torch

from backends.test_mixture_ops import (
    FACTOR_SHAPES,
    SHAPE,
    TOKENS,
    WIDTH,
    load_experts,
    recur,
    route_by_sigmoid,
    scale_by_runs,
)
from foveal import ModelError
from foveal.backends.backend import Update
from foveal.backends.cuda import adapters
from foveal.backends.cuda.kernels import lora
from foveal.backends.cuda.ops import CudaOps
from foveal.backends.ops import Routing
from foveal.backends.torch import TorchOps
from gpu.precision import rounding
from support.helpers import InMemory
from support.ops import assert_matches, indices, normal, run
from support.quantized_matrices import RandomCodes


def assert_near(cuda, function, *arrays, roundings=1):
    """An inner value may round the other way, which shows in proportion to the largest result."""
    expected = run(TorchOps(cuda.precision), function, *arrays)
    tolerance = rounding(cuda, roundings) * abs(expected).max()
    np.testing.assert_allclose(run(cuda, function, *arrays), expected, 0, tolerance)


@pytest.mark.parametrize(
    ("rows", "routing", "activation"),
    [(1, Routing(2), "clamped_swiglu"), (35, Routing(3, False), "silu"), (33, Routing(5), "gelu")],
)
def test_experts(cuda, rows, routing, activation):
    def mix(ops, x, logits, residual):
        return ops.experts(x, logits, load_experts(ops, 5), routing, activation, residual)

    logits = normal(rows, 5)
    logits[0] = 1  # A tie goes to the lower numbers.
    assert_near(cuda, mix, normal(rows, WIDTH, scale=2), logits, normal(rows, WIDTH, seed=1))


@pytest.mark.parametrize("renormalizes", [False, True])
def test_experts_that_sigmoids_weigh(cuda, renormalizes):
    assert_near(cuda, partial(route_by_sigmoid, renormalizes), normal(9, WIDTH), normal(9, 5))


@pytest.mark.parametrize("shape", FACTOR_SHAPES)
def test_a_factor_may_be_one_row_or_have_a_column_for_each_run(cuda, shape):
    assert_near(cuda, scale_by_runs, normal(19, 57), normal(*shape, seed=1))


def test_experts_may_differ_in_their_formats(cuda, stand_in):
    names = ["MXFP4", "MXFP4", "Q4_K", "activation order", "activation order", "fp8 in blocks"]

    def mix(ops, x, logits):
        def matrix(number, outputs, inputs):
            return ops.load_matrix(
                [RandomCodes(names[number], outputs, inputs, number)], None, inputs == 64
            )

        ups, downs = ([matrix(n, 64, inputs) for n in range(6)] for inputs in (64, 32))
        experts = ops.load_experts(ups, downs, np.ones(6, np.float32))
        return ops.experts(x, logits, experts, Routing(2), "silu")

    assert_near(cuda, mix, normal(3, 64), np.eye(3, dtype=np.float32).repeat(2, axis=1))
    assert not stand_in or stand_in.launches["_expert_product"] == 2 * 5


def test_a_row_of_nan_harms_no_other(gpu):
    def mix(ops, x, logits):
        return ops.experts(x, logits, load_experts(ops, 3, bias=False), Routing(2), "silu")

    x, logits = normal(3, WIDTH), normal(3, 3)
    expected = run(TorchOps("float32"), mix, x, logits)
    expected[1] = logits[1] = np.nan
    np.testing.assert_allclose(run(CudaOps(gpu, "float32"), mix, x, logits), expected, 1e-4, 1e-4)


def test_the_delta_rule(gpu):
    def two_steps(ops):
        states = ops.new_states(SHAPE, 4)
        first = recur(ops, states, TOKENS[:9], [(6, 0, {1: 1, 5: 2}), (3, 0, {0: 3})])
        second = recur(ops, states, TOKENS[9:16], [(1, 2, {}), (4, 1, {}), (2, 3, {})])
        return torch.cat([first, second])

    assert_matches(CudaOps(gpu, "float32"), two_steps)


def update(rank, outputs, first, seed=0):
    return Update(normal(rank, 150, seed=seed, scale=0.1), normal(outputs, rank, seed=seed), first)


def adaptable(ops):
    parts = [InMemory(normal(70, 150, seed=seed, scale=0.1)) for seed in range(2)]
    return ops.with_adapters(ops.load_matrix(parts, normal(140)))


@pytest.mark.parametrize("programs", [1, 16])
def test_each_row_gets_its_adapter_s_update(cuda, monkeypatch, programs):
    monkeypatch.setattr(lora, "SPARE_TILES", 0)
    cuda.gpu.programs = programs

    def layer(ops, x, ids):
        matrix = adaptable(ops)
        for adapter in (5, 900, 7):
            ops.set_adapter(matrix, adapter, [update(3, 70, 0, adapter), update(18, 60, 80)])
        ops.set_adapter(matrix, 7, [])
        ops.set_adapter(matrix, 8, [update(2, 140, 0)])
        ops.use_adapters([(ids, ids)])
        mixed = ops.linear(x, matrix)
        ops.use_adapters(8)
        return ops.join([mixed, ops.linear(x, matrix)])

    assert_near(cuda, layer, normal(24, 150), indices([0, 900, 7, 8, *[5] * 18, 0, 900]))


def test_the_limits_on_adapters_are_named(gpu):
    ops = CudaOps(gpu, "float32")
    matrix = adaptable(ops)
    with pytest.raises(ModelError, match="ranks add up to 2049"):
        ops.set_adapter(matrix, 1, [update(2048, 70, 0), update(1, 70, 70)])
    for adapter in range(1, adapters.SLOTS + 1):
        ops.set_adapter(matrix, adapter, [update(1, 70, 0)])
    with pytest.raises(ModelError, match="Lower max_cpu_loras"):
        ops.set_adapter(matrix, 999, [update(1, 70, 0)])
    ops.set_adapter(matrix, 2, [])
    ops.set_adapter(matrix, 999, [update(1, 70, 0)])
