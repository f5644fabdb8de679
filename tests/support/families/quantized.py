"""Checkpoints that the bitsandbytes package quantizes, each with a twin of its decoded weights."""

import torch
from bitsandbytes import functional

from support.checkpoints import copy_with


def four_bit(kind="nf4", nested=False, blocksize=64, storage=torch.uint8):
    """A format: from a weight to its tensors, by their names' ends, and its decoded values."""

    def quantize(weight):
        packed, state = functional.quantize_4bit(
            weight,
            blocksize=blocksize,
            compress_statistics=nested,
            quant_type=kind,
            quant_storage=storage,
        )
        side = {
            f".weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()
        }
        # As one row: bitsandbytes' AVX-512 kernel takes wrong scales where blocks straddle rows.
        state.dtype, state.shape = torch.float32, torch.Size([1, weight.numel()])
        return {".weight": packed, **side}, functional.dequantize_4bit(packed, state)

    return quantize


def int8(weight):
    codes, largest, _ = functional.int8_vectorwise_quant(weight.half())
    tensors = {
        ".weight": codes,
        ".SCB": largest,
        ".weight_format": torch.tensor(0, dtype=torch.uint8),
    }
    return tensors, functional.int8_vectorwise_dequant(codes, largest)


def plain(weight):
    return {".weight": weight}, weight


def is_linear(name, tensor):
    kept = ("embed", "lm_head", "resampler.attn")
    return tensor.ndim == 2 and name.endswith(".weight") and not any(word in name for word in kept)


def quantize(source, root, formats, applies=is_linear):
    """The layers take the formats in turn, by name. Returns the quantized folder and its twin."""
    decoded = {}

    def pack(tensors):
        names = sorted(name for name, tensor in tensors.items() if applies(name, tensor))
        for number, name in enumerate(names):
            parts, values = formats[number % len(formats)](tensors[name])
            decoded[name] = values.reshape(tensors[name].shape).clone()
            tensors.update(
                {name.removesuffix(".weight") + end: part for end, part in parts.items()}
            )

    described = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    quantized = copy_with(source, root / "quantized", pack, config=described)
    return quantized, copy_with(source, root / "decoded", lambda tensors: tensors.update(decoded))
