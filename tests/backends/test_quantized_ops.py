"""Products with quantized weights against "decode, then multiply", on every instruction set."""

import itertools

import bitsandbytes
import numpy as np
import pytest
import torch

from foveal.backends.bit_packing import BYTES, fields_of
from foveal.backends.native import NativeOps, _kernels, open_device
from foveal.backends.quantized import QuantizedMatrix
from foveal.backends.torch import TorchOps
from foveal.weights.quant.bitsandbytes.nf4 import TABLE, unpack_nibbles
from support.helpers import InMemory
from support.ops import normal, run
from support.quantized_matrices import FORMATS, Nibbles, every_format, quantized


def assert_as_decoded(native, parts, rows, activation="none", gated=False, extras=False):
    outputs = sum(part.shape[0] for part in parts)
    bias = normal(outputs) if extras else None
    arrays = [normal(rows, parts[0].shape[1]), *[normal(rows, outputs // (1 + gated))] * extras]

    def layer(parts):
        return lambda ops, x, *residual: ops.linear(
            x, ops.load_matrix(parts, bias, gated), activation, *residual
        )

    reference = TorchOps(native.precision)
    decoded = [
        InMemory(part.weights) if isinstance(part, QuantizedMatrix) else part for part in parts
    ]
    expected = run(reference, layer(decoded), *arrays)
    for ops in (native, reference):
        np.testing.assert_allclose(run(ops, layer(parts), *arrays), expected, 2e-5, 2e-5)


@every_format
@pytest.mark.parametrize(
    ("rows", "outputs"),
    [(1, 1), (1, 131), (2, 40), (3, 70), (4, 17), (5, 131), (14, 70), (103, 37)],
)
def test_a_product_is_that_of_the_decoded_weights(native, format_, rows, outputs):
    assert_as_decoded(native, [quantized(format_, outputs)], rows)


@pytest.mark.parametrize("format_", ["small blocks", "straddling bytes too", "ragged int8"])
@pytest.mark.parametrize("kinds", ["ccc", "cpc", "ppc", "cco", "cc", "cp", "pc", "oc"])
@pytest.mark.parametrize("rows", [1, 9])
def test_stacked_and_gated_parts_may_be_in_any_mix_of_formats(native, format_, kinds, rows):
    """A part is quantized, plain, or in another format. Two parts are a gate and its up part."""
    gated, inputs = len(kinds) == 2, FORMATS[format_][1]
    make = {
        "c": lambda outputs, seed: quantized(format_, outputs, seed),
        "p": lambda outputs, seed: InMemory(normal(outputs, inputs, seed=seed, scale=0.1)),
        "o": lambda outputs, seed: Nibbles((outputs, inputs), 16, seed),
    }
    parts = [make[kind](37 if gated else 21 + 9 * i, i) for i, kind in enumerate(kinds)]
    assert_as_decoded(native, parts, rows, "gelu_tanh", gated, extras=True)


@pytest.mark.parametrize("format_", ["whole blocks", "straddling"])
def test_float32_keeps_every_bit_of_the_table_and_bfloat16_rounds_once(native, format_):
    matrix = quantized(format_, 33, exact=False)
    identity = np.eye(matrix.shape[1], dtype=np.float32)
    weights = run(native, lambda ops, x: ops.linear(x, ops.load_matrix([matrix])), identity).T
    np.testing.assert_allclose(
        weights, matrix.weights, rtol=0 if native.precision == "float32" else 2**-7
    )


@pytest.mark.parametrize("rows", [1, 9])
def test_the_table_s_rounding_errors_cancel_along_a_row(native, rows):
    """NF4's values, merely rounded to bf16, are too large by 2e-4 on average."""
    matrix = quantized("whole blocks", 64, exact=False)
    ones = np.ones((rows, matrix.shape[1]), np.float32)
    sums = run(native, lambda ops, x: ops.linear(x, ops.load_matrix([matrix])), ones)
    bias = (sums - ones @ matrix.weights.T).mean() / matrix.shape[1] / matrix.scales.mean()
    assert abs(bias) < 2e-5


@every_format
def test_the_same_bits_for_any_rows_and_threads(native, format_):
    parts = [
        quantized(format_, 131, seed, **({} if "int8" in format_ else {"exact": False}))
        for seed in range(2)
    ]
    x = np.random.default_rng(0).standard_normal((110, parts[0].shape[1]), np.float32)
    weight = native.load_matrix(parts, normal(262), gated=True)
    whole = native.to_numpy(native.linear(native.tensor(x), weight, "silu"))
    for threads, rows in itertools.product([1, 2, 5], [*range(1, 10), 15, 16, 17, 31]):
        ops = NativeOps(open_device(threads), native.precision)
        np.testing.assert_array_equal(
            ops.to_numpy(ops.linear(ops.tensor(x[-rows:]), weight, "silu")), whole[-rows:]
        )


@pytest.mark.parametrize("count", [1, 63, 64, 129, 3420 * 77])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_quantizer_gives_bitsandbytes_codes_and_scales(isa, count, dtype):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)).to(dtype)
    values[64:128] = 0
    packed, state = bitsandbytes.functional.quantize_4bit(values, blocksize=64, quant_type="nf4")
    np.testing.assert_array_equal(TABLE, state.code)
    theirs, floats = unpack_nibbles(packed.numpy().ravel())[:count], values.float().numpy()
    for ops in (NativeOps(open_device(2), "float32"), TorchOps("float32")):
        codes, scales = ops.quantize(floats, TABLE, 64)
        np.testing.assert_array_equal(scales, state.absmax)
        # At a tie, both codes are equally near.
        shares = floats / np.maximum(scales, 1e-30).repeat(64)[:count]
        np.testing.assert_allclose(abs(TABLE[codes] - shares), abs(TABLE[theirs] - shares), 0, 3e-7)
        assert np.mean(codes != theirs) < 1e-4


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows_in_its_scale(native, value):
    values = np.ones(200, np.float32)
    values[70] = value
    for ops in (native, TorchOps(native.precision)):
        assert np.isfinite(ops.quantize(values, TABLE, 64)[1]).tolist() == [True, False, True, True]


def test_mistaken_arguments_raise_instead_of_touching_memory():
    ops = NativeOps(open_device(1), "bfloat16")
    scales = _kernels.Factors(np.zeros(64, np.uint8), _kernels.Number.F32, 64, 1, 1)

    def matrix(inputs, input_block=0):
        codes = np.zeros(8 * inputs, np.uint8)
        return _kernels.Quantized(
            codes, 4, 8, None, 1, False, [scales], [], None, None, inputs, input_block, True, None
        )

    with pytest.raises(ValueError, match="do not match"):
        matrix(128)
    with pytest.raises(ValueError, match="cannot take rounded inputs"):
        matrix(64, input_block=48)
    for rows, width, problem in (17, 64, "do not fit"), (16, 32, "out of range"):
        with pytest.raises(ValueError, match=problem):
            codes = np.zeros((rows, width), np.uint8)
            ops.device.pack_codes(matrix(64), codes, fields_of(BYTES, 64), 0, (0, 0, 1))
    with pytest.raises(ValueError, match="input's width"):
        ops.linear(ops.tensor(normal(1, 64)), ops.load_matrix([quantized("small blocks", 3)]))
