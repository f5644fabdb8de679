"""Random quantized matrices in every kind of format, with their decoded weights."""

import numpy as np
import pytest

from foveal.backends.bit_packing import SIGNED_BYTES, BitPacking
from foveal.backends.native import NativeOps, open_device
from foveal.backends.quantized import NUMBERS, Factor, QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.backends.torch import TorchOps
from foveal.weights.gguf.blocks import TYPES
from foveal.weights.quant.bitsandbytes.nf4 import TABLE, FourBit
from foveal.weights.quant.floats import FP4
from foveal.weights.quant.rounding import with_rounded_inputs
from support.ops import normal, run

# Each is a block size, or None for int8, with the inputs that make it one kind of case.
FORMATS = {
    "whole blocks": (64, 1088),
    "small blocks": (32, 96),
    "large blocks": (256, 1280),
    "blocks that end mid-row, in step": (256, 576),
    "straddling": (64, 1076),
    "straddling bytes too": (64, 35),
    "many rows to a block": (4096, 78),
    "tiny blocks": (6, 36),
    "int8": (None, 1088),
    "ragged int8": (None, 531),
}
every_format = pytest.mark.parametrize("format_", FORMATS)


def exact_scales(generator, *shape):
    """Powers of two, so that a weight is exact in bf16 and only the sums can differ."""
    return np.exp2(generator.integers(-7, -2, shape)).astype(np.float32)


class Nibbles(FourBit):
    def __init__(self, shape, blocksize, seed=0, exact=True):
        generator, count = np.random.default_rng(seed), np.prod(shape)
        table = normal(16) if exact else TABLE
        super().__init__(shape, table, blocksize)
        self.codes = generator.integers(0, 16, count, np.uint8)
        self.scales = exact_scales(generator, -(-count // blocksize))
        self.scales *= 1 if exact else generator.random(len(self.scales), np.float32)
        self.weights = (table[self.codes] * self.scales.repeat(blocksize)[:count]).reshape(shape)

    def flat_pieces(self):
        step = 3 * self.period * self.shape[1]
        for start in range(0, len(self.codes), step):
            yield self.codes[start : start + step], self.scales[start // self.blocksize :]


class Bytes(QuantizedMatrix):
    def __init__(self, shape, seed=0):
        generator = np.random.default_rng(seed)
        self.shape, self.scheme = shape, QuantScheme(8, (Factor("F32", shape[1]),))
        self.codes = generator.integers(-128, 128, shape, np.int8)
        self.scales = exact_scales(generator, shape[0], 1) / 64
        self.weights = self.codes * self.scales

    def quantized_pieces(self):
        yield QuantizedRows(self.codes.view(np.uint8), (self.scales,), SIGNED_BYTES)


def _with_zero_points(bits, span, kind):
    return QuantScheme(bits, (Factor("F16", span),), (Factor(kind, span),), has_zero_points=True)


WHOLE_ROW = 1 << 20
SCHEMES = {name: each.scheme for name, each in TYPES.items()} | {
    "awq": _with_zero_points(4, 128, "U4"),
    "gptq in 2 bits": _with_zero_points(2, 64, "U4"),
    "gptq in 3 bits": _with_zero_points(3, 32, "U4"),
    "gptq in 8 bits": _with_zero_points(8, 48, "I8"),
    "activation order": QuantScheme(4, (Factor("BF16", 32),)),
    "nvfp4": QuantScheme(4, (Factor("F8_E4M3", 16), Factor("F32", WHOLE_ROW)), table=FP4),
    "fp8 in blocks": QuantScheme(8, (Factor("F32", 128),), is_fp8=True),
    "fp8 by row": QuantScheme(8, (Factor("BF16", WHOLE_ROW),), is_fp8=True),
}


class RandomCodes(QuantizedMatrix):
    """One of SCHEMES. Its factors are powers of two and small integers, so weights are exact."""

    def __init__(self, name, outputs, inputs, seed=0):
        generator, scheme = np.random.default_rng(seed), SCHEMES[name]
        if name == "activation order":
            order = generator.permutation(np.arange(-32, inputs).clip(-1))
            scheme = scheme._replace(order=order.astype(np.int32).tobytes())
        self.name, self.shape, self.scheme = name, (outputs, inputs), scheme
        packing = TYPES[name].packing if name in TYPES else BitPacking.dense(scheme.bits)
        blocks = -(-self.depth // (TYPES[name].weights if name in TYPES else 8))
        codes = generator.integers(0, 256, (outputs, blocks * packing.block_bytes), np.uint8)
        codes[scheme.is_fp8 & (codes | 128 == 255)] = 0  # That would be NaN.

        def numbers(factor):
            shape = outputs, scheme.numbers(factor, inputs)
            small = exact_scales(generator, *shape) / 2 ** (scheme.bits - 2)
            return {
                "F32": small,
                "F16": small,
                "BF16": small.view(np.uint32) >> 16,
                "F8_E8M0": small.view(np.uint32) >> 23,
                "F8_E4M3": generator.integers(0, 64, shape),
                "I8": generator.integers(-4, 4, shape),
            }.get(factor.type, generator.integers(0, 4, shape))

        factors = tuple(numbers(each).astype(NUMBERS[each.type]) for each in scheme.factors)
        self._rows = QuantizedRows(codes, factors, packing)

    def quantized_pieces(self):
        yield from (self._rows.picked(rows) for rows in (slice(3), slice(3, None)))


def quantized(format_, outputs, seed=0, **options):
    block, inputs = FORMATS[format_]
    return (
        Nibbles((outputs, inputs), block, seed, **options)
        if block
        else Bytes((outputs, inputs), seed)
    )


def assert_integer_products(matrix, weights):
    """They equal PyTorch's on the same rounded inputs, and have the same bits for any rows."""
    x, native = normal(37, weights.shape[1], seed=1), NativeOps(open_device(2), "bfloat16")
    x[3] = 0

    def product(ops, x):
        parts = [with_rounded_inputs(matrix)]
        return run(ops, lambda ops, x: ops.linear(x, ops.load_matrix(parts)), x)

    whole, exact = product(native, x), x @ weights.T
    if with_rounded_inputs(matrix).scheme.input_block:
        np.testing.assert_allclose(whole, product(TorchOps("bfloat16"), x), 0, 2e-5 * exact.std())
    # A block of 128 normal values is rounded to 0.7% of its spread, and FP8 weights are as well.
    assert (whole - exact).std() < 0.012 * exact.std()
    for rows in (1, 2, 3, 4, 5, 7, 16):
        np.testing.assert_array_equal(product(native, x[:rows]), whole[:rows])
