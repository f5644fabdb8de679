"""Formats as compressed-tensors and auto-round write them, for `quantized.quantize`."""

import importlib.util
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from compressed_tensors.compressors.base import compress_module, decompress_module
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationScheme,
    initialize_module_for_quantization,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

# The package's own module would patch transformers, which is every other test's reference.
sys.modules["auto_round"] = importlib.util.module_from_spec(importlib.util.find_spec("auto_round"))
importlib.import_module("auto_round.schemes")  # In any other order, its imports are circular.
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm  # noqa: E402
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp  # noqa: E402


class Format(NamedTuple):
    write: Callable  # From a weight to its tensors, by their names' ends, and its decoded values.
    config: dict


def _layer(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.float().clone()
    return layer


def _tensors(layer):
    return {f".{name}": value.contiguous().clone() for name, value in layer.state_dict().items()}


def _extremes(weight, height, width):
    """The least and the largest weight of each block."""
    pool = torch.nn.MaxPool2d((height, width), ceil_mode=True)
    return -pool(-weight[None])[0], pool(weight[None])[0]


def compressed(preset=None, **weights):
    scheme = (
        preset_name_to_scheme(preset, ["Linear"])
        if preset
        else QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    )
    args = scheme.weights

    def write(weight):
        layer, (outputs, inputs) = _layer(weight), weight.shape
        initialize_module_for_quantization(layer, scheme.model_copy(), force_zero_point=False)
        block = args.block_structure or (1, args.group_size or inputs)
        low, high = _extremes(
            layer.weight.data, *weight.shape if args.strategy == "tensor" else block
        )
        overall = None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = overall = generate_gparam(low.min(), high.max())
        scales, zeros = calculate_qparams(low, high, args, overall)
        layer.weight_scale.data = scales.reshape(layer.weight_scale.shape)
        if not args.symmetric:
            layer.weight_zero_point.data = zeros.reshape(layer.weight_scale.shape)
        compress_module(layer)
        tensors = _tensors(layer)
        decompress_module(layer)
        values = layer.weight.data.float()
        if args.type == "float" and args.num_bits == 4:  # The package decodes these in bf16.
            steps = scales.repeat_interleave(args.group_size, 1).float() / (overall or 1)
            values = torch.round(2 * values / steps) / 2 * steps
        assert values.shape == (outputs, inputs)
        return tensors, values

    groups = {"group_0": scheme.model_dump(mode="json")}
    return Format(write, {"quant_method": "compressed-tensors", "config_groups": groups})


def renamed(format_, config, **names):
    """The same numbers as another tool stores them. A name may come with a change of values."""

    def write(weight):
        tensors, values = format_.write(weight)
        for old, new in names.items():
            name, change = new if isinstance(new, tuple) else (new, torch.clone)
            tensors[f".{name}"] = change(tensors.pop(f".{old}"))
        return tensors, values

    return Format(write, config)


def _scales_and_zeros(weight, bits, group, is_symmetric):
    low, high = _extremes(weight.float(), 1, group)
    if is_symmetric:
        scales = (torch.maximum(-low, high) / (2 ** (bits - 1) - 0.5)).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((high - low) / (2**bits - 1)).half().float()
    return scales, torch.round(-low / scales).clamp(1, 2**bits - 1)


def awq(group=32, config=None):
    def write(weight):
        scales, zeros = _scales_and_zeros(weight, 4, group, False)
        layer = WQLinear_GEMM.from_linear(_layer(weight), 4, group, False, scales.T, zeros.T, "cpu")
        values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
        return _tensors(layer), values.T

    own = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return Format(write, config or own)


def gptq(bits=4, group=32, sym=False, desc_act=False, zeros_are_exact=False, config=None):
    def write(weight):
        (outputs, inputs), seed = weight.shape, torch.Generator().manual_seed(0)
        size = inputs if group == -1 else group
        # Each input's place in the order of activation.
        places = torch.randperm(inputs, generator=seed) if desc_act else torch.arange(inputs)
        ordered = weight[:, places.argsort()]
        scales, zeros = _scales_and_zeros(ordered, bits, size, sym)
        kind = (qlinear_torch if zeros_are_exact else qlinear_torch_zp).QuantLinear
        layer = kind(bits, group, inputs, outputs, bias=False)
        layer.device = "cpu"
        layer.pack(_layer(ordered), scales, zeros, device="cpu")
        tensors = _tensors(layer)
        layer.scales = layer.scales.float()
        layer.group_size = 1  # Its forward pass has no short last group.
        own = torch.arange(inputs) // size
        layer.scales, layer.qzeros = layer.scales[own], layer.qzeros[own]
        values = layer(torch.eye(inputs)).T[:, places]
        if desc_act:  # The packer knows no such order, so its words are put in it here.
            shifts = torch.arange(0, 32, bits)[:, None]
            codes = (layer.qweight[:, None] >> shifts & 2**bits - 1).flatten(0, 1)[places]
            tensors[".qweight"] = (codes.unflatten(0, (-1, len(shifts))) << shifts).sum(1).int()
        return tensors | {".g_idx": (places // size).int()}, values

    own = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act}
    return Format(write, config or own | {"checkpoint_format": "gptq" + "_v2" * zeros_are_exact})


def _auto_round(packing):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 32, "packing_format": packing}


_BLOCKS = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [64, 64]}
FORMATS = {
    "w4a16": compressed(num_bits=4, group_size=32),
    "w4a16 asymmetric": compressed(num_bits=4, group_size=32, symmetric=False),
    "w4a16 by row": compressed(num_bits=4, strategy="channel", symmetric=False),
    "w3a16": compressed(num_bits=3, group_size=16, symmetric=False),
    "w6a16": compressed(num_bits=6, group_size=32),
    "w8a16": compressed(num_bits=8, group_size=32),
    "w8a16 asymmetric": compressed(num_bits=8, group_size=32, symmetric=False),
    "w8a8": compressed("W8A8"),
    "fp8 by tensor": compressed("FP8"),
    "fp8 by row": compressed("FP8_DYNAMIC"),
    "fp8 by block": compressed(**_BLOCKS),
    "mxfp8": compressed("MXFP8A16"),
    "nvfp4": compressed("NVFP4"),
    "mxfp4": compressed("MXFP4A16"),
    "block fp8": renamed(
        compressed(**_BLOCKS),
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 64]},
        weight_scale="weight_scale_inv",
    ),
    "modelopt nvfp4": renamed(
        compressed("NVFP4A16"),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        weight_packed="weight",
        weight_global_scale=("weight_scale_2", lambda scale: 1 / scale[0]),
    ),
    "modelopt fp8": renamed(compressed("FP8"), {"quant_algo": "FP8"}),
    "awq": awq(),
    "gptq": gptq(),
    "gptq symmetric": gptq(sym=True),
    "gptq by row": gptq(group=-1),
    "gptq with a short last group": gptq(group=128),
    "gptq in activation order": gptq(desc_act=True),
    "gptq in activation order, 8 bits": gptq(8, 64, sym=True, desc_act=True),
    "gptq in 2 bits": gptq(2),
    "gptq in 3 bits": gptq(3),
    "gptq v2": gptq(zeros_are_exact=True),
    "auto-round": gptq(zeros_are_exact=True, config=_auto_round("auto_round")),
    "auto-round as gptq": gptq(sym=True, config=_auto_round("auto_round:auto_gptq")),
    "auto-round as awq": awq(config=_auto_round("auto_round:auto_awq")),
}


def add_zero_biases(tensors):
    """As AutoGPTQ does, to each quantized layer that has none."""
    for name in [name for name in tensors if name.endswith(".scales")]:
        zeros = torch.zeros(tensors[name].shape[1], dtype=torch.float16)
        tensors.setdefault(name.replace(".scales", ".bias"), zeros)
