"""AWQ: each word has the 4-bit codes of eight outputs for one input."""

from collections.abc import Collection
from functools import partial

import numpy as np

from foveal.backends.bit_packing import BitField, BitPacking
from foveal.backends.quantized import QuantScheme
from foveal.hub.settings import Settings
from foveal.utils.arrays import Array
from foveal.weights.quant.gptq import transposed_scales
from foveal.weights.quant.layers import Grouped, Layer, Reader, gather, zero_points

NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of a word's outputs is, from its lowest bits.


def reader(config: Settings) -> Reader:
    config.require("bits", 4)
    config.require("w_bit", 4)
    for key in ("version", "format"):
        config.require(key, "gemm", "GEMM")
    sizes = [config.get("group_size", config.get("q_group_size", 0))]
    return partial(gather, markers=[".qweight"], read=partial(AWQ, sizes=sizes))


class AWQ(Grouped):
    packing = BitPacking(4, (BitField((0,), 8, 4),))  # The low half of each byte.

    def __init__(self, layer: Layer, sizes: Collection[int]) -> None:
        self._words = layer.matrix(".qweight", "I32")
        inputs, words = self._words.shape
        zeros = layer.matrix(".qzeros", "I32")
        stored = layer.matrix(".scales", shape=(zeros.shape[0], 8 * words))
        scales = transposed_scales(stored, inputs, sizes)
        codes = _by_output(zeros.reshaped(stored.shape[0], words).read_as(np.uint32))
        points = zero_points(codes & 15, 4, scales)
        super().__init__(layer, (8 * words, inputs), QuantScheme(4, ()), [scales], points)

    def read_codes(self, rows: range) -> Array:
        words = self._words.read_columns(np.uint32, range(rows.start // 8, -(-rows.stop // 8)))
        return _by_output(words)[rows.start % 8 :][: len(rows)]


def _by_output(words: Array) -> Array:
    """From [input, word] to [output, input], with each code in the low half of a byte."""
    columns = np.ascontiguousarray(words.T)
    codes = np.empty((len(columns), 8, len(words)), np.uint8)
    for output, nibble in enumerate(NIBBLES):
        np.right_shift(columns, 4 * nibble, out=codes[:, output], casting="unsafe")
    return codes.reshape(-1, len(words))
