"""GPTQ and AWQ, whose outputs run along the rows of their tensors of 32-bit words."""

from collections.abc import Collection
from functools import partial

import numpy as np

from foveal.backends.bit_packing import BitField, BitPacking
from foveal.backends.quantized import Factor, QuantScheme
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.utils.arrays import Array
from foveal.weights.quant.layers import (
    Grid,
    Grouped,
    Layer,
    Reader,
    block_size,
    gather,
    read_numbers,
    zero_points,
)
from foveal.weights.safetensors_file import StoredTensor

BITS = (2, 3, 4, 8)
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of a word's outputs is, from its lowest bits.


def gptq_reader(config: Settings, zeros_are_exact: bool = False) -> Reader:
    config.require("bits", *BITS)
    config.require("is_marlin_format", False)
    for key in ("checkpoint_format", "format"):
        config.require(key, "gptq", "gptq_v2")
        zeros_are_exact |= config.get(key, "") == "gptq_v2"
    config.require("pack_dtype", "int32")
    read = partial(GPTQ, sizes=[config.get("group_size", 0)], zero_offset=int(not zeros_are_exact))
    return partial(gather, markers=[".qweight"], read=read)


class GPTQ(Grouped):
    """Each word has codes of one output."""

    def __init__(self, layer: Layer, sizes: Collection[int], zero_offset: int) -> None:
        self._words, stored = layer.matrix(".qweight", "I32"), layer.matrix(".scales")
        (words, outputs), zeros = self._words.shape, layer.matrix(".qzeros", "I32")
        # A config may give some layers other bits than the rest, so the shapes decide.
        bits = 32 * zeros.shape[1] // outputs
        if bits not in BITS or stored.shape != (zeros.shape[0], outputs):
            raise ModelError(f"the shapes of {layer.name}'s qweight, qzeros and scales disagree")
        inputs, self.packing = 32 * words // bits, BitPacking.dense(bits)
        scales = _transposed_scales(stored, inputs, sizes)
        codes = self.packing.unpack(zeros.read_as(np.int32).view(np.uint8), outputs)
        points = zero_points((codes.T + zero_offset) & ((1 << bits) - 1), bits, scales)
        groups = layer.take(".g_idx", inputs, "I32") if ".g_idx" in layer.tensors else None
        super().__init__(layer, (outputs, inputs), QuantScheme(bits, ()), [scales], points, groups)

    def read_codes(self, rows: range) -> Array:
        words = self._words.read_columns(np.int32, rows)
        return np.ascontiguousarray(words.T).view(np.uint8)


def _transposed_scales(stored: StoredTensor, inputs: int, sizes: Collection[int]) -> Grid:
    factor = Factor(stored.dtype, block_size(stored, stored.shape[0], inputs, sizes))
    return Grid(factor, lambda: read_numbers(stored, factor).T)


def awq_reader(config: Settings) -> Reader:
    config.require("bits", 4)
    config.require("w_bit", 4)
    for key in ("version", "format"):
        config.require(key, "gemm", "GEMM")
    sizes = [config.get("group_size", config.get("q_group_size", 0))]
    return partial(gather, markers=[".qweight"], read=partial(AWQ, sizes=sizes))


class AWQ(Grouped):
    """Each word has the 4-bit codes of eight outputs for one input."""

    packing = BitPacking(4, (BitField((0,), 8, 4),))  # The low half of each byte.

    def __init__(self, layer: Layer, sizes: Collection[int]) -> None:
        self._words = layer.matrix(".qweight", "I32")
        inputs, words = self._words.shape
        zeros = layer.matrix(".qzeros", "I32")
        stored = layer.matrix(".scales", shape=(zeros.shape[0], 8 * words))
        scales = _transposed_scales(stored, inputs, sizes)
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
    for output, nibble in enumerate(AWQ_NIBBLES):
        np.right_shift(columns, 4 * nibble, out=codes[:, output], casting="unsafe")
    return codes.reshape(-1, len(words))


def auto_round_reader(config: Settings) -> Reader:
    """auto-round writes the layouts of others."""
    config.require("data_type", "int")
    packing = config.get("packing_format", config.get("backend", "auto_round:auto_gptq"))
    if "awq" in packing:
        return awq_reader(config)
    return gptq_reader(config, zeros_are_exact="gptq" not in packing or "gptqmodel" in packing)
