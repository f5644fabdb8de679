"""Quantized formats. Each is a reader, which turns a file's tensors into `QuantizedMatrix`es."""

from collections.abc import Callable
from typing import TypeAlias

from foveal.backends.quantized import QuantizedMatrix
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.weights.experts import unstacked
from foveal.weights.quant import mxfp4
from foveal.weights.quant.bitsandbytes.stored import gather_layers
from foveal.weights.safetensors_file import StoredTensor

Stored: TypeAlias = StoredTensor | QuantizedMatrix
# A reader folds each quantized layer's tensors into one matrix, named `<layer>.weight`.
Reader: TypeAlias = Callable[[dict[str, StoredTensor]], dict[str, Stored]]

# By `quant_method`. Each takes the config's `quantization_config`.
READERS: dict[str, Callable[[Settings], Reader]] = {
    "bitsandbytes": lambda _: gather_layers,
    "mxfp4": lambda _: mxfp4.gather_layers,
}


def read_method(config: Settings) -> str:
    """The first bitsandbytes configs named no method, and some of its files have no config."""
    quantization = config.section("quantization_config")
    is_early = not quantization.values or {"load_in_4bit", "load_in_8bit"} & {*quantization.values}
    return quantization.get("quant_method", "bitsandbytes" if is_early else "an unknown method")


def find_reader(config: Settings) -> Reader:
    if (method := read_method(config)) not in READERS:
        known = " and ".join(READERS)
        raise ModelError(f"{config.origin} is quantized with {method}; only {known} are supported")
    read = READERS[method](config.section("quantization_config"))
    interleaves = config.get("model_type", "") == "gpt_oss"
    return lambda tensors: read(unstacked(tensors, interleaves))
