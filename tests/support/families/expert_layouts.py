"""Experts as tools other than transformers store them. Each gives a folder and its plain twin."""

import re

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints import copy_with
from support.families.formats import FORMATS
from support.families.quantized import four_bit, quantize


def mxfp4(source, root):
    """gpt-oss with random MXFP4 experts, and with what transformers decodes from them."""
    decoded = {}

    def pack(tensors):
        bytes_ = {"generator": torch.Generator().manual_seed(0), "dtype": torch.uint8}
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = experts, outputs, inputs // 32
            blocks = torch.randint(256, (*shape, 16), **bytes_)
            scales = torch.randint(119, 123, shape, **bytes_)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            decoded[name] = convert_moe_packed_tensors(blocks, scales).contiguous()

    config = {"quantization_config": {"quant_method": "mxfp4"}}
    packed = copy_with(source, root / "packed", pack, config=config)
    return packed, copy_with(source, root / "decoded", lambda tensors: tensors.update(decoded))


def unsloth(source, root, write=None):
    """gpt-oss with a linear layer for the router, and two for each expert."""
    write, decoded = write or four_bit(nested=True), {}

    def pack(tensors):
        for name in [*tensors]:
            if ".router." in name:
                tensors[name.replace(".router.", ".router.linear.")] = tensors.pop(name)
            elif name.endswith("_proj"):
                biases, values = tensors.pop(f"{name}_bias"), []
                for number, weight in enumerate(tensors.pop(name).mT):
                    parts, own = write(weight.contiguous())
                    parts[".bias"] = biases[number].clone()
                    tensors |= {f"{name}s.{number}{end}": part for end, part in parts.items()}
                    values.append(own.reshape(weight.shape).T)
                decoded[name] = torch.stack(values)

    config = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    packed = copy_with(source, root / "packed", pack, config=config)
    return packed, copy_with(source, root / "decoded", lambda tensors: tensors.update(decoded))


def under_moe(source, root, format_=FORMATS["modelopt nvfp4"]):
    """Gemma 4, with a linear layer for each part of an expert, under `moe.experts`."""

    def rename(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name.replace(".experts.", ".moe.experts.")] = tensors.pop(name)

    def is_expert(name, _):
        return re.search(r"\.experts\..*weight", name)

    packed, twin = quantize(source, root, [format_.write], is_expert, format_.config)
    return copy_with(packed, packed, rename), twin
