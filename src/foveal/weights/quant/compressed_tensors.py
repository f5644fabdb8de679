"""compressed-tensors, which llm-compressor writes. A layer's tensors tell its format."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from foveal.backends.bit_packing import SIGNED_BYTES, BitPacking
from foveal.backends.quantized import QuantizedMatrix, QuantScheme
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.weights.quant import floats
from foveal.weights.quant.layers import (
    INTEGER_BITS,
    Grid,
    Layer,
    Reader,
    RowMajor,
    gather,
    zero_points,
)
from foveal.weights.safetensors_file import StoredTensor

FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
)
ZEROS, GROUPS = ".weight_zero_point", ".weight_g_idx"


def reader(config: Settings) -> Reader:
    config.require("format", *FORMATS)
    config.require("transform_config", {})  # Its rotations would have to be applied to the inputs.
    config.section("sparsity_config").require("format", "dense")
    named = config.section("config_groups")
    groups = [named.section(name) for name in named.values]
    weights = [group.section("weights") for group in groups]
    for group, own in zip(groups, weights, strict=True):
        group.require("format", *FORMATS)
        own.require("num_bits", *INTEGER_BITS)
    sizes = [n for w in weights for n in (w.get("group_size", 0), *w.sizes("block_structure", []))]
    return partial(
        gather,
        markers=[".weight_scale", ".weight_packed"],
        read=partial(_read_layer, widths=[w.get("num_bits", 8) for w in weights], sizes=sizes),
        rounds_inputs=any(group.section("input_activations").values for group in groups),
    )


def _read_layer(layer: Layer, widths: Sequence[int], sizes: Collection[int]) -> QuantizedMatrix:
    if ".weight_packed" not in layer.tensors:
        is_fp8 = (weight := layer.tensors.get(".weight")) and weight.dtype == "F8_E4M3"
        return floats.fp8(layer, sizes) if is_fp8 else _bytes(layer, sizes)
    codes = layer.matrix(".weight_packed", "I32", "U8")
    if codes.dtype == "I32":
        return _packed(layer, codes, widths, sizes)
    layer.tensors.pop(".weight_shape", None)
    if ".weight_global_scale" in layer.tensors:
        return floats.nvfp4(layer, codes, ".weight_global_scale", power=-1)
    return floats.mxfp4(layer, codes, ".weight_scale")


def _bytes(layer: Layer, sizes: Collection[int]) -> QuantizedMatrix:
    codes, stored = layer.matrix(".weight", "I8"), layer.grid(".weight_scale")
    (outputs, inputs), scales, zeros = codes.shape, Grid.of(stored, codes.shape, sizes), None
    if ZEROS in layer.tensors:
        signed = layer.take(ZEROS, stored.shape[0] * stored.shape[1], "I8").read_as(np.uint8)
        zeros = zero_points(signed.reshape(stored.shape) ^ 128, 8, scales)
    groups = _groups(layer, inputs)
    matrix = RowMajor(layer, (outputs, inputs), QuantScheme(8, ()), [scales], zeros, groups)
    return matrix.stored_in(codes, SIGNED_BYTES)


def _packed(
    layer: Layer, codes: StoredTensor, widths: Sequence[int], sizes: Collection[int]
) -> QuantizedMatrix:
    declared = layer.take(".weight_shape", 2, "I64", "I32")
    outputs, inputs = declared.read_as(np.int64 if declared.dtype == "I64" else np.int32).tolist()
    fitting = [bits for bits in widths if codes.shape == (outputs, -(-inputs * bits // 32))]
    if not fitting:
        raise ModelError(
            f"tensor {codes.name} has shape {list(codes.shape)}, which is not that of "
            f"{outputs} by {inputs} weights at any of the config's num_bits"
        )
    bits, stored = fitting[0], layer.grid(".weight_scale")
    packing, scales, zeros = BitPacking.dense(bits), Grid.of(stored, (outputs, inputs), sizes), None
    if ZEROS in layer.tensors:  # They are packed along the outputs.
        rows, count = stored.shape
        words = layer.matrix(ZEROS, "I32", shape=(-(-rows * bits // 32), count)).read_as(np.int32)
        unpacked = packing.unpack(np.ascontiguousarray(words.T).view(np.uint8), rows)
        zeros = zero_points(unpacked.T, bits, scales)
    groups = _groups(layer, inputs)
    matrix = RowMajor(layer, (outputs, inputs), QuantScheme(bits, ()), [scales], zeros, groups)
    return matrix.stored_in(codes, packing)


def _groups(layer: Layer, inputs: int) -> StoredTensor | None:
    return layer.take(GROUPS, inputs, "I32") if GROUPS in layer.tensors else None
