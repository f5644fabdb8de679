"""NVFP4 and FP8, as NVIDIA's Model Optimizer saves them."""

from functools import partial

from foveal.backends.quantized import QuantizedMatrix
from foveal.hub.settings import Settings
from foveal.weights.quant import fp4, fp8
from foveal.weights.quant.layers import Layer, Reader, gather

FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
WEIGHT_ONLY = ("W4A16_NVFP4", "FP8_PB_WO")


def reader(config: Settings) -> Reader:
    config.require("quant_algo", "NVFP4", "MIXED_PRECISION", *FP8, *WEIGHT_ONLY)
    rounds_inputs = config.get("quant_algo", "") not in WEIGHT_ONLY
    return partial(gather, markers=[".weight_scale"], read=_read_layer, rounds_inputs=rounds_inputs)


def _read_layer(layer: Layer) -> QuantizedMatrix:
    if ".weight_scale_2" in layer.tensors:
        return fp4.nvfp4(layer, layer.matrix(".weight", "U8"), ".weight_scale_2", power=1)
    return fp8.read_layer(layer, sizes=[128])
