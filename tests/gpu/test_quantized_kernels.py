"""Products with packed weights of every format, against the reference."""

import numpy as np
import pytest
import torch

from foveal import InputError, ModelError
from foveal.backends.cuda import matrices
from foveal.backends.cuda.ops import CudaOps
from foveal.backends.torch import TorchOps
from foveal.weights.quant.bitsandbytes.nf4 import TABLE
from foveal.weights.quant.layers import values_of
from gpu.precision import SUMS, rounding
from support.helpers import InMemory
from support.ops import assert_matches, indices, normal, run
from support.quantized_matrices import (
    FORMATS,
    SCHEMES,
    Nibbles,
    RandomCodes,
    every_format,
    quantized,
)


def assert_as_decoded(cuda, parts, rows, gated=False):
    def layer(parts):
        return lambda ops, x: ops.linear(x, ops.load_matrix(parts, gated=gated))

    x = normal(rows, parts[0].shape[1])
    decoded = [InMemory(getattr(part, "weights", getattr(part, "values", None))) for part in parts]
    expected = run(TorchOps(cuda.precision), layer(decoded), x)
    np.testing.assert_allclose(run(cuda, layer(parts), x), expected, SUMS, SUMS)


@every_format
@pytest.mark.parametrize(("rows", "outputs"), [(1, 70), (33, 5), (matrices.FEW_ROWS + 1, 5)])
def test_a_quantized_product_is_that_of_the_decoded_weights(cuda, format_, rows, outputs):
    assert_as_decoded(cuda, [quantized(format_, outputs)], rows)


@pytest.mark.parametrize(("block", "roundings"), [(64, 1), (32, 2)])
def test_every_code_has_its_value_in_the_table(cuda, block, roundings):
    matrix = Nibbles((9, 128), block, exact=False)
    identity = np.eye(128, dtype=np.float32)
    weights = run(cuda, lambda ops, x: ops.linear(x, ops.load_matrix([matrix])), identity).T
    np.testing.assert_allclose(weights, matrix.weights, rounding(cuda, roundings), 1e-7)


def test_a_quantized_product_of_many_rows_is_not_split(cuda):
    cuda.gpu.programs = 1
    assert_as_decoded(cuda, [Nibbles((3, 320), 64)], 65)


@pytest.mark.parametrize("kinds", ["ccc", "cpc", "ppo", "oc"])
def test_stacked_and_gated_parts_may_be_in_any_mix_of_formats(cuda, kinds):
    inputs = FORMATS["straddling bytes too"][1]
    make = {
        "c": lambda seed: quantized("straddling bytes too", 21, seed),
        "p": lambda seed: InMemory(normal(21, inputs, seed=seed, scale=0.1)),
        "o": lambda seed: Nibbles((21, inputs), 16, seed),
    }
    assert_as_decoded(cuda, [make[k](i) for i, k in enumerate(kinds)], 2, gated=len(kinds) == 2)


def test_quantizing_gives_the_reference_s_codes(cuda):
    values = normal(1000)
    for ours, theirs in zip(
        *(ops.quantize(values, TABLE, 64) for ops in (cuda, TorchOps("float32"))), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_in_registers_for_cublas_and_as_a_table(cuda, stand_in, name):
    matrix = RandomCodes(name, 7, 352)

    def layer(ops, x):
        return ops.linear(x, ops.load_matrix([matrix]))

    for rows, kernel in ((2, "_quantized_product"), (matrices.FEW_ROWS + 1, "_decode")):
        assert_matches(cuda, layer, normal(rows, 352))
        assert not stand_in or stand_in.launches.pop(kernel) == 1
    if not matrix.scheme.order:
        rows = run(
            cuda, lambda ops, ids: ops.embed(ops.load_matrix([matrix]), ids), indices([6, 0])
        )
        np.testing.assert_allclose(rows, values_of(matrix)[[6, 0]], rounding(cuda), 0)


@pytest.mark.parametrize(("name", "rows"), [("fp8 in blocks", 3), ("fp8 by row", 130)])
def test_fp8_inputs_have_a_scale_for_each_128(gpu, name, rows):
    """Each group's largest is a power of two times FP8's, so no division decides a tie."""
    if not gpu.has_fp8:
        pytest.skip("needs FP8 tensor cores")
    matrix, x = RandomCodes(name, 70, 328), np.pad(normal(rows, 328, scale=90), ((0, 0), (0, 56)))
    groups = torch.from_numpy(x).view(rows, 3, 128).clamp(-448, 448)
    groups[:, :, 5] = 448
    scales = 2.0 ** -torch.arange(8, 11)[:, None]
    x, rounded = (
        (each * scales).flatten(1)[:, :328].numpy()
        for each in (groups, groups.to(torch.float8_e4m3fn).float())
    )
    x[1] = rounded[1] = 0
    ops = CudaOps(gpu, "float16", rounds_inputs=True)
    found = run(ops, lambda ops, x: ops.linear(x, ops.load_matrix([matrix])), x)
    expected = rounded @ values_of(matrix).T
    # Hopper's FP8 tensor cores keep 14 bits of a sum.
    np.testing.assert_allclose(found, expected, 0, 2**-10 * abs(expected).max())
    assert abs(found - x @ values_of(matrix).T).max() > 2**-8 * abs(expected).max()


def test_inputs_that_cannot_be_rounded_are_refused(gpu):
    gpu.has_fp8 = True
    with pytest.raises(ModelError, match=r"is for FP8 weights .* awq is not such"):
        CudaOps(gpu, "float16", rounds_inputs=True).load_matrix([RandomCodes("awq", 4, 128)])
    gpu.has_fp8 = False
    with pytest.raises(InputError, match="needs FP8 tensor cores"):
        CudaOps(gpu, "float16", rounds_inputs=True)
