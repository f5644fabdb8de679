"""4-bit and 8-bit floats. MXFP4 has a power of two for every 32, NVFP4 an FP8 scale for every 16,
and FP8 a scale for the whole matrix, for each row, or for each block."""

from collections.abc import Collection
from functools import partial

import numpy as np

from foveal.backends.bit_packing import BYTES, NIBBLES
from foveal.backends.quantized import Factor, QuantizedMatrix, QuantScheme
from foveal.hub.settings import Settings
from foveal.weights.quant.layers import FLOATS, Grid, Layer, Reader, RowMajor, checked, gather
from foveal.weights.safetensors_file import StoredTensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4 = (*MAGNITUDES, *(-value for value in MAGNITUDES))
MX_BLOCK, NV_BLOCK = 32, 16
FP8_SCALES = (".weight_scale", ".weight_scale_inv")  # Despite its name, the second multiplies too.
FP8, WEIGHT_ONLY = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), ("W4A16_NVFP4", "FP8_PB_WO")  # modelopt's.


def mxfp4(layer: Layer, codes: StoredTensor, scales: str) -> QuantizedMatrix:
    return _matrix(layer, codes, _block_scales(layer, codes, scales, MX_BLOCK, "U8", "F8_E8M0"))


def nvfp4(layer: Layer, codes: StoredTensor, overall: str, power: int) -> QuantizedMatrix:
    """Every scale is multiplied by the tensor `overall`, to this power."""
    tensor, (outputs, pairs) = layer.take(overall, 1), codes.shape
    with np.errstate(divide="ignore"):
        number = checked(tensor.read()[None] ** np.float32(power), tensor.name)
    fine = _block_scales(layer, codes, ".weight_scale", NV_BLOCK, "F8_E4M3")
    return _matrix(layer, codes, fine, Grid(Factor("F32", 2 * pairs), lambda: number, outputs))


def _block_scales(layer: Layer, codes: StoredTensor, suffix: str, block: int, *dtypes: str) -> Grid:
    outputs, inputs = codes.shape[0], 2 * codes.shape[1]
    scales = layer.matrix(suffix, *dtypes, shape=(outputs, -(-inputs // block)))
    return Grid.of(scales, (outputs, inputs), [block])


def _matrix(layer: Layer, codes: StoredTensor, *scales: Grid) -> QuantizedMatrix:
    shape, scheme = (codes.shape[0], 2 * codes.shape[1]), QuantScheme(4, (), table=FP4)
    return RowMajor(layer, shape, scheme, scales).stored_in(codes, NIBBLES)


def fp8_reader(config: Settings) -> Reader:
    config.require("fmt", "e4m3")
    read = partial(fp8, sizes=config.sizes("weight_block_size", []))
    return partial(gather, markers=FP8_SCALES, read=read, rounds_inputs=True)


def fp8(layer: Layer, sizes: Collection[int] = ()) -> QuantizedMatrix:
    codes = layer.matrix(".weight", "F8_E4M3")
    outputs, inputs = codes.shape
    stored = layer.grid(FP8_SCALES[FP8_SCALES[1] in layer.tensors], *FLOATS, "F8_E8M0", "U8")
    scales, scheme = Grid.of(stored, codes.shape, sizes), QuantScheme(8, (), is_fp8=True)
    return RowMajor(layer, (outputs, inputs), scheme, [scales]).stored_in(codes, BYTES)


def modelopt_reader(config: Settings) -> Reader:
    """NVFP4 and FP8, as NVIDIA's Model Optimizer saves them."""
    config.require("quant_algo", "NVFP4", "MIXED_PRECISION", *FP8, *WEIGHT_ONLY)
    rounds_inputs = config.get("quant_algo", "") not in WEIGHT_ONLY
    return partial(gather, markers=[".weight_scale"], read=_modelopt, rounds_inputs=rounds_inputs)


def _modelopt(layer: Layer) -> QuantizedMatrix:
    if ".weight_scale_2" in layer.tensors:
        return nvfp4(layer, layer.matrix(".weight", "U8"), ".weight_scale_2", power=1)
    return fp8(layer, sizes=[128])


def mxfp4_reader(_: Settings) -> Reader:
    """gpt-oss's experts, whose codes are stored as [output, block, byte]."""
    return partial(
        gather,
        markers=[".blocks"],
        read=lambda own: mxfp4(own, own.grid(".blocks", "U8"), ".scales"),
    )
