"""GPTQ: each word has codes of one output, and the outputs run along the tensors' rows."""

from collections.abc import Collection
from functools import partial

import numpy as np

from foveal.backends.bit_packing import BitPacking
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


def reader(config: Settings, zeros_are_exact: bool = False) -> Reader:
    config.require("bits", *BITS)
    config.require("is_marlin_format", False)
    for key in ("checkpoint_format", "format"):
        config.require(key, "gptq", "gptq_v2")
        zeros_are_exact |= config.get(key, "") == "gptq_v2"
    config.require("pack_dtype", "int32")
    read = partial(GPTQ, sizes=[config.get("group_size", 0)], zero_offset=int(not zeros_are_exact))
    return partial(gather, markers=[".qweight"], read=read)


class GPTQ(Grouped):
    def __init__(self, layer: Layer, sizes: Collection[int], zero_offset: int) -> None:
        self._words, stored = layer.matrix(".qweight", "I32"), layer.matrix(".scales")
        (words, outputs), zeros = self._words.shape, layer.matrix(".qzeros", "I32")
        # A config may give some layers other bits than the rest, so the shapes decide.
        bits = 32 * zeros.shape[1] // outputs
        if bits not in BITS or stored.shape != (zeros.shape[0], outputs):
            raise ModelError(f"the shapes of {layer.name}'s qweight, qzeros and scales disagree")
        inputs, self.packing = 32 * words // bits, BitPacking.dense(bits)
        scales = transposed_scales(stored, inputs, sizes)
        codes = self.packing.unpack(zeros.read_as(np.int32).view(np.uint8), outputs)
        points = zero_points((codes.T + zero_offset) & ((1 << bits) - 1), bits, scales)
        groups = layer.take(".g_idx", inputs, "I32") if ".g_idx" in layer.tensors else None
        super().__init__(layer, (outputs, inputs), QuantScheme(bits, ()), [scales], points, groups)

    def read_codes(self, rows: range) -> Array:
        words = self._words.read_columns(np.int32, rows)
        return np.ascontiguousarray(words.T).view(np.uint8)


def transposed_scales(stored: StoredTensor, inputs: int, sizes: Collection[int]) -> Grid:
    factor = Factor(stored.dtype, block_size(stored, stored.shape[0], inputs, sizes))
    return Grid(factor, lambda: read_numbers(stored, factor).T)
