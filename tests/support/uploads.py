"""Small checkpoints from the files of real uploads. Only their sizes and token ids change."""

import json
import os
import re
import shutil
from pathlib import Path

import torch

from foveal.hub.layout import QUANTIZATION_FILES
from foveal.hub.settings import Settings
from foveal.verify.processors import load_config
from support import checkpoints
from support.families import expert_layouts, formats
from support.families.formats import FORMATS
from support.families.quantized import is_linear, quantize
from support.random_checkpoint import hub_shapes, save_weights, write_json

ROOT = Path(os.environ.get("FOVEAL_UPLOADS", "nowhere"))
VOCABULARY = 512
# By model_type, the small family that lends a tokenizer, and any processor that an upload lacks.
LENDERS = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "qwen3-vl"),
    "qwen2_vl": "qwen2-vl",
    "qwen2_5_vl": "qwen2.5-vl",
    "llava": "llava-1.5",
    "gemma3": "gemma3",
    "gemma4": "gemma4-sparse",
    "mistral3": "mistral3",
}
# The layers that show each kind of a family's layers. Two suffice for the others.
LAYERS = {"gemma3_text": 6, "gemma4_text": 6, "qwen3_5_text": 4, "qwen3_5_moe_text": 4}
TEXT_SIZES = {
    # transformers cannot tell how experts are stacked if they are half as wide as the model.
    "intermediate_size": 128,
    "moe_intermediate_size": 384,
    **dict.fromkeys(("num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "top_k_experts"), 2),
    "shared_expert_intermediate_size": 128,
    "vocab_size_per_layer_input": VOCABULARY,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_global_key_value_heads": 1,
    "sliding_window": 8,
}
TOWER_SIZES = {
    **dict.fromkeys(("depth", "num_hidden_layers"), 3),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2),
    "hidden_size": 32,
    "embed_dim": 32,
    "intermediate_size": 48,
    "head_dim": 16,
    "global_head_dim": 16,
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
}


def read(path):
    return json.loads(path.read_text())


def folder_of(name):
    return ROOT.parent / "models" / name[1:] if name.startswith("@") else ROOT / name


def _with_sizes(config, whole, sizes):
    """A size is set if the config gives it, or transformers has a default for it."""
    own = {key: size for key, size in sizes.items() if config.get(key) or whole.get(key)}
    return config | own


def shrunk(config, lender):
    whole = load_config(Settings(json.loads(json.dumps(config)), "config.json"))[0]
    real = whole.get_text_config().to_dict()
    heads, layers = real["num_attention_heads"], LAYERS.get(real["model_type"], 2)
    sizes = {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1 if real["num_key_value_heads"] < heads else 2,
        "hidden_size": 2
        * min(128, real["hidden_size"] // heads if not real.get("head_dim") else real["head_dim"]),
    }

    def text(own):
        kinds = {"layer_types": own["layer_types"][:layers]} if own.get("layer_types") else {}
        return _with_sizes(own, real, TEXT_SIZES) | sizes | kinds

    def with_ids(own):
        for key, value in own.items():
            if re.search(r"_token_(id|index)$", key) and value is not None:
                small = [id_ % 256 for id_ in value] if isinstance(value, list) else value % 256
                own[key] = lender.get(key, small)
        return own

    config = with_ids(text(config) if "hidden_size" in config else dict(config))
    if "text_config" in config:
        config["text_config"] = with_ids(text(config["text_config"]))
    if vision := config.get("vision_config"):
        vision = _with_sizes(vision, whole.vision_config.to_dict(), TOWER_SIZES)
        output = "hidden_size" if config["model_type"] == "qwen2_vl" else "out_hidden_size"
        has_output = config["model_type"].startswith("qwen")
        config["vision_config"] = vision | ({output: sizes["hidden_size"]} if has_output else {})
    return config


def _resized(settings, vision):
    """A lender's processor takes the upload's patches."""
    own = {k: _resized(v, vision) if isinstance(v, dict) else v for k, v in settings.items()}
    keys = {"patch_size": "patch_size", "height": "image_size", "width": "image_size"}
    sizes = {key: vision.get(theirs) for key, theirs in keys.items() if key in own}
    return own | {key: size for key, size in sizes.items() if size}


def save_plain(upload, folder, family):
    """The upload in 16 bits, whatever its own format. `family` is the fixture."""
    config = read(upload / "config.json")
    config.pop("quantization_config", None)
    lender = family(LENDERS.get(config["model_type"], "qwen3")).folder
    own = {path.name for path in upload.glob("*.j*")} - {*QUANTIZATION_FILES, "case.json"}
    own = {name for name in own if not name.endswith(".index.json")}
    kinds = [kind for kind in ("template", "processor") if any(kind in name for name in own)]
    folder.mkdir()
    for path in lender.glob("*.j*"):
        if "processor" in path.name and "processor" not in kinds:
            settings = _resized(read(path), config["vision_config"])
            write_json(
                folder / path.name, {k: v for k, v in settings.items() if k != "image_seq_length"}
            )
        elif not any(kind in path.name for kind in kinds):
            shutil.copyfile(path, folder / path.name)
    for name in own:
        shutil.copyfile(upload / name, folder / name)
    write_json(folder / "config.json", shrunk(config, read(lender / "config.json")))
    save_weights(folder, hub_shapes(folder), torch.bfloat16)
    return folder


def in_decoder(name, tensor):
    is_small = tensor.ndim == 2 and min(tensor.shape) < 32
    return is_linear(name, tensor) and not is_small and not re.search("vis(ual|ion)", name)


def _writers(quantization):
    """The formats that a quantization config asks for."""
    if quantization.get("quant_method") == "gptq":
        keys = ("bits", "group_size", "sym", "desc_act")
        return [formats.gptq(*(quantization[key] for key in keys))]
    if quantization.get("quant_method") == "fp8":
        block = {"strategy": "block", "block_structure": quantization["weight_block_size"]}
        own = block if block["block_structure"] else {"strategy": "tensor"}
        fp8 = formats.compressed(num_bits=8, type="float", **own)
        return [formats.renamed(fp8, {}, weight_scale="weight_scale_inv")]
    if quantization.get("quant_method") == "compressed-tensors":
        [group] = quantization["config_groups"].values()
        return [formats.compressed(**group["weights"])]
    kinds = {"NVFP4": ["nvfp4"], "FP8": ["fp8"], "MIXED_PRECISION": ["nvfp4", "fp8"]}
    return [FORMATS[f"modelopt {kind}"] for kind in kinds[quantization["quant_algo"]]]


def in_own_format(upload, plain, root):
    """The checkpoint in the upload's format and with its config, and a twin in plain numbers."""
    stated = read(upload / "config.json").get("quantization_config")
    sides = [path for name in QUANTIZATION_FILES if (path := upload / name).exists()]
    if not (stated or sides):
        return checkpoints.copy_with(plain, root / "copy"), plain
    quantization = stated or read(sides[0])["quantization"]
    if quantization.get("quant_method") == "mxfp4":
        folder, twin = expert_layouts.mxfp4(plain, root)
    else:
        folder, twin = quantize(plain, root, [f.write for f in _writers(quantization)], in_decoder)
    own = {"quantization_config": stated} if stated else {}
    write_json(folder / "config.json", read(plain / "config.json") | own)
    for path in sides:
        shutil.copyfile(path, folder / path.name)
    return folder, twin


def in_layout(upload, case, plain, root):
    """The same, for an upload of which only the way that it stores its tensors is known."""
    if case.get("pack") == "unsloth-experts":
        return expert_layouts.unsloth(plain, root)
    if case.get("pack") == "moe-experts":
        return expert_layouts.under_moe(plain, root)
    if case.get("pack") == "ct":
        config = read(upload / "quantization_config.json")
        return quantize(plain, root, [_writers(config)[0].write], in_decoder, config)
    own = formats.gptq(case["bits"], 128, sym=True) if "bits" in case else FORMATS["nvfp4"]
    folder, twin = quantize(plain, root, [own.write], in_decoder, own.config)
    if case.get("zero_biases"):
        checkpoints.copy_with(folder, folder, formats.add_zero_biases)
    if "files" in case:
        checkpoints.copy_with(
            folder, folder, lambda t: t.update({"mtp.fc.weight": torch.ones(2, 4)})
        )
        checkpoints.move_to_files(folder, case["files"])
    return folder, twin
