"""Quantized formats. Each is a reader, which turns a file's tensors into `QuantizedMatrix`es."""

from collections.abc import Callable
from pathlib import Path

from foveal.errors import ModelError
from foveal.hub.layout import QUANTIZATION_FILES
from foveal.hub.settings import Settings
from foveal.weights.experts import read_by_expert
from foveal.weights.other_names import with_usual_names
from foveal.weights.quant import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from foveal.weights.quant.bitsandbytes.stored import gather_layers
from foveal.weights.quant.in_flight import METHODS
from foveal.weights.quant.layers import Reader


def _auto_round(config: Settings) -> Reader:
    """auto-round writes the layouts of others."""
    config.require("data_type", "int")
    packing = config.get("packing_format", config.get("backend", "auto_round:auto_gptq"))
    if "awq" in packing:
        return awq.reader(config)
    return gptq.reader(config, zeros_are_exact="gptq" not in packing or "gptqmodel" in packing)


# By `quant_method`. Each takes the config's `quantization_config`.
READERS: dict[str, Callable[[Settings], Reader]] = {
    "auto-round": _auto_round,
    "awq": awq.reader,
    "bitsandbytes": lambda _: gather_layers,
    "compressed-tensors": compressed_tensors.reader,
    "fp8": fp8.reader,
    "gptq": gptq.reader,
    "modelopt": modelopt.reader,
    "mxfp4": mxfp4.reader,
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
    return lambda stored: read_by_expert(read, with_usual_names(stored, kind), kind == "gpt_oss")


def least_bits(config: Settings) -> int:
    """The bits of a weight, in the most coarsely quantized layers of a quantized checkpoint."""
    own = config.section("quantization_config")
    groups = own.section("config_groups")
    widths = [groups.section(name).section("weights").get("num_bits", 8) for name in groups.values]
    has_bytes = read_method(config) == "fp8" or own.get("load_in_8bit", False)
    usual = 8 if has_bytes or own.get("quant_algo", "").startswith("FP8") else 4
    return min(widths, default=own.get("bits", usual))
