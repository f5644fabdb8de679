"""Quantized formats. Each is a reader, which turns a file's tensors into `QuantizedMatrix`es."""

from collections.abc import Callable
from typing import TypeAlias

from foveal.backends.quantized import QuantizedMatrix
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.weights.quant.bitsandbytes.stored import gather_layers
from foveal.weights.safetensors_file import StoredTensor

Stored: TypeAlias = StoredTensor | QuantizedMatrix
# A reader folds each quantized layer's tensors into one matrix, named `<layer>.weight`.
Reader: TypeAlias = Callable[[dict[str, StoredTensor]], dict[str, Stored]]

# By `quant_method`. Each takes the config's `quantization_config`.
READERS: dict[str, Callable[[Settings], Reader]] = {"bitsandbytes": lambda _: gather_layers}


def find_reader(config: Settings) -> Reader:
    """The first bitsandbytes configs named no method, and some of its files have no config."""
    quantization = config.section("quantization_config")
    is_early = not quantization.values or {"load_in_4bit", "load_in_8bit"} & {*quantization.values}
    method = quantization.get("quant_method", "bitsandbytes" if is_early else "an unknown method")
    if method not in READERS:
        known = ", ".join(READERS)
        raise ModelError(f"{config.origin} is quantized with {method}; only {known} is supported")
    return READERS[method](quantization)
