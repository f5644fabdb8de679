"""FP8 weights, with a scale for the whole matrix, for each row, or for each block."""

from collections.abc import Collection
from functools import partial

from foveal.backends.bit_packing import BYTES
from foveal.backends.quantized import QuantizedMatrix, QuantScheme
from foveal.hub.settings import Settings
from foveal.weights.quant.layers import FLOATS, Grid, Layer, Reader, RowMajor, gather

SCALES = (".weight_scale", ".weight_scale_inv")  # Despite its name, the second multiplies too.


def reader(config: Settings) -> Reader:
    config.require("fmt", "e4m3")
    read = partial(read_layer, sizes=config.sizes("weight_block_size", []))
    return partial(gather, markers=SCALES, read=read, rounds_inputs=True)


def read_layer(layer: Layer, sizes: Collection[int] = ()) -> QuantizedMatrix:
    codes = layer.matrix(".weight", "F8_E4M3")
    outputs, inputs = codes.shape
    stored = layer.grid(SCALES[SCALES[1] in layer.tensors], *FLOATS, "F8_E8M0", "U8")
    scales, scheme = Grid.of(stored, codes.shape, sizes), QuantScheme(8, (), is_fp8=True)
    return RowMajor(layer, (outputs, inputs), scheme, [scales]).stored_in(codes, BYTES)
