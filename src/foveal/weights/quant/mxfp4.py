"""MXFP4, as gpt-oss stores its experts."""

from functools import partial

from foveal.backends.quantized import QuantizedMatrix
from foveal.hub.settings import Settings
from foveal.weights.quant import fp4
from foveal.weights.quant.layers import Layer, Reader, gather


def reader(_: Settings) -> Reader:
    return partial(gather, markers=[".blocks"], read=_read_layer)


def _read_layer(layer: Layer) -> QuantizedMatrix:
    codes = layer.grid(".blocks", "U8")  # It is stored as [output, block, byte].
    return fp4.mxfp4(layer, codes, ".scales")
