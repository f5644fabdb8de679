"""Quantized formats. Each is a reader, which turns a file's tensors into `QuantizedMatrix`es."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from foveal.errors import ModelError
from foveal.hub.layout import QUANTIZATION_FILES
from foveal.hub.settings import Settings
from foveal.weights.experts import read_by_expert
from foveal.weights.quant import compressed_tensors, floats, gptq
from foveal.weights.quant.bitsandbytes.stored import gather_layers
from foveal.weights.quant.in_flight import METHODS
from foveal.weights.quant.layers import Reader
from foveal.weights.safetensors_file import StoredTensor

# By `quant_method`. Each takes the config's `quantization_config`.
READERS: dict[str, Callable[[Settings], Reader]] = {
    "auto-round": gptq.auto_round_reader,
    "awq": gptq.awq_reader,
    "bitsandbytes": lambda _: gather_layers,
    "compressed-tensors": compressed_tensors.reader,
    "fp8": floats.fp8_reader,
    "gptq": gptq.gptq_reader,
    "modelopt": floats.modelopt_reader,
    "mxfp4": floats.mxfp4_reader,
}
# A tool that quantizes only linear layers makes one of each expert, and names them its own way.
_GEMMA4 = {r"\.moe\.experts\.": ".experts."}
_GRANITE = {
    r"_moe\.input_linear\.weight$": "_moe.experts.gate_up_proj",
    r"_moe\.output_linear\.weight$": "_moe.experts.down_proj",
    r"\.router\.layer\.": ".router.",
}
# By `model_type`, what some uploads call the tensors that transformers saves under other names.
OTHER_NAMES = {
    "bert": {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    **dict.fromkeys(("granitemoe", "granitemoehybrid", "granitemoeshared"), _GRANITE),
    "gpt_oss": {
        r"\.(gate_up|down)_projs\.(\d+)\.": r".\2.\1_proj.",
        r"\.router\.linear\.": ".router.",
    },
}


def with_side_file(config: Settings, folder: Path) -> Settings:
    if not config.section("quantization_config").values:
        for name, method in QUANTIZATION_FILES.items():
            if (side := Settings.read(folder / name, required=False)).values:
                own = {"quant_method": method, **side.get("quantization", dict(side.values))}
                return config.overridden({"quantization_config": own})
    return config


def read_method(config: Settings) -> str | None:
    """The first bitsandbytes configs named no method, and neither do some of modelopt's."""
    quantization = config.section("quantization_config")
    if not quantization.values:
        return None
    unnamed = "modelopt" if "quant_algo" in quantization.values else "an unknown method"
    is_early = {"load_in_4bit", "load_in_8bit"} & {*quantization.values}
    return quantization.get("quant_method", "bitsandbytes" if is_early else unnamed).lower()


def check_quantization(config: Settings, asked: str | None, stored: str | None) -> None:
    if stored is None and asked not in (None, *METHODS):
        raise ModelError(
            f"quantization={asked!r} needs a checkpoint in that format, and {config.origin} names "
            f"none. To quantize while loading, choose from {', '.join(METHODS)}"
        )
    # vLLM runs all three with the same kernels, and its users mix their names.
    are_akin = {asked, stored} <= {"awq", "gptq", "auto-round"}
    if stored and asked not in (None, stored) and not are_akin:
        needs = "16-bit weights" if asked in METHODS else "a checkpoint in that format"
        raise ModelError(
            f"{config.origin} is quantized with {stored} already, and quantization={asked!r} needs "
            f"{needs}: drop quantization"
        )


def find_reader(config: Settings) -> Reader:
    # Some of bitsandbytes' checkpoints do not say that they are.
    if (method := read_method(config) or "bitsandbytes") not in READERS:
        known = ", ".join(READERS)
        raise ModelError(f"{config.origin} is quantized with {method}; only {known} are supported")
    read = READERS[method](config.section("quantization_config"))
    kind = config.get("model_type", "")
    return lambda stored: read_by_expert(read, _with_usual_names(stored, kind), kind == "gpt_oss")


def least_bits(config: Settings) -> int:
    """The bits of a weight, in the most coarsely quantized layers of a quantized checkpoint."""
    own = config.section("quantization_config")
    groups = own.section("config_groups")
    widths = [groups.section(name).section("weights").get("num_bits", 8) for name in groups.values]
    has_bytes = read_method(config) == "fp8" or own.get("load_in_8bit", False)
    usual = 8 if has_bytes or own.get("quant_algo", "").startswith("FP8") else 4
    return min(widths, default=own.get("bits", usual))


def _with_usual_names(
    stored: Mapping[str, StoredTensor], model_type: str
) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        usual = name
        for pattern, replacement in OTHER_NAMES.get(model_type, {}).items():
            usual = re.sub(pattern, replacement, usual)
        if (other := tensors.setdefault(usual, tensor)) is not tensor:
            raise ModelError(f"tensors {other.name} and {tensor.name} are the same layer's")
    return tensors
