"""4-bit floats. MXFP4 has a power of two for every 32, and NVFP4 an FP8 scale for every 16."""

import numpy as np

from foveal.backends.bit_packing import NIBBLES
from foveal.backends.quantized import Factor, QuantizedMatrix, QuantScheme
from foveal.weights.quant.layers import Grid, Layer, RowMajor, checked
from foveal.weights.safetensors_file import StoredTensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4 = (*MAGNITUDES, *(-value for value in MAGNITUDES))
MX_BLOCK, NV_BLOCK = 32, 16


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
