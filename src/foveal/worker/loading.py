"""From options to a back end, and to a checkpoint's config, tokenizer and model."""

import logging
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from foveal.backends import open_backend
from foveal.backends.ops import Ops, Precision
from foveal.errors import InputError, ModelError
from foveal.hub import download as hub
from foveal.hub.layout import MISTRAL_CONFIG, Layout
from foveal.hub.settings import Settings
from foveal.models import find_family
from foveal.models.base import Family, Model
from foveal.models.files import ModelFiles
from foveal.models.processor import Processor
from foveal.options import EngineOptions
from foveal.prompts.tokenizer import Tokenizer, load_tokenizer
from foveal.utils import host
from foveal.utils.extras import needs_extra
from foveal.weights import mistral
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.quant.bitsandbytes.nf4 import Quantizer
from foveal.weights.sharding import Sharding, decoder_scopes
from foveal.weights.source import Weights
from foveal.worker.memory import MemoryBudget

if TYPE_CHECKING:
    from foveal.backends.cuda.ops import CudaOps

logger = logging.getLogger("foveal")

ADAPTER_CONFIG = "adapter_config.json"
MERGE_THE_ADAPTER = "To use it, merge it into its base model with peft's merge_and_unload"


def open_ops(options: EngineOptions) -> Ops:
    """On the CPU."""
    return open_backend(options.backend, _precision(options.dtype), thread_count(options))


def open_gpu_ops(options: EngineOptions, index: int) -> "CudaOps":
    try:
        from foveal.backends.cuda.gpu import Gpu
        from foveal.backends.cuda.ops import CudaOps
    except ModuleNotFoundError as error:  # On a node of Ray's.
        raise InputError(needs_extra("a GPU", "gpu")) from error
    precision = "bfloat16" if options.dtype == "auto" else options.dtype
    return CudaOps(Gpu(index), cast(Precision, precision), options.enforce_eager)


def _precision(dtype: str) -> Precision:
    if dtype == "float16":
        logger.warning("float16 runs as bfloat16 on a CPU")
    return "float32" if dtype == "float32" else "bfloat16"


def thread_count(options: EngineOptions) -> int:
    return requested_threads(options) or host.usable_cores()


def requested_threads(options: EngineOptions) -> int | None:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    from_environment = int(requested) if requested.isdecimal() else None
    return options.num_threads or from_environment or None


def _layout(options: EngineOptions) -> Layout:
    return Layout(options.config_format, options.tokenizer_mode, options.load_format)


def _locate(name: str, options: EngineOptions, **keywords: Any) -> Path:
    cache, token = options.download_dir, options.hf_token
    return hub.locate(name, cache_dir=cache, token=token, layout=_layout(options), **keywords)


def locate_model(options: EngineOptions, weights_only: bool = False) -> Path:
    """Whatever the small files would be refused for is found before the weights are fetched."""
    vet = partial(read_config if weights_only else read_small_files, options=options)
    return _locate(options.model, options, revision=options.revision, vet=vet)


def read_small_files(
    folder: Path, options: EngineOptions
) -> tuple[Settings, Family, Tokenizer, Processor | None]:
    config, family = read_config(folder, options)
    tokenizer = open_tokenizer(folder, options)
    files = ModelFiles(config, folder, tokenizer)
    return config, family, tokenizer, family.processor(files) if family.processor else None


def warn_of_adapter(folder: Path) -> None:
    """transformers would apply it, where peft is installed."""
    if (folder / ADAPTER_CONFIG).is_file():
        logger.warning(
            "%s has an adapter (%s), which is not applied: the answers are those of the weights "
            "beside it. %s",
            *(folder, ADAPTER_CONFIG, MERGE_THE_ADAPTER),
        )


def open_tokenizer(model_folder: Path, options: EngineOptions) -> Tokenizer:
    folder = model_folder
    if options.tokenizer and options.tokenizer != options.model:
        folder = _locate(options.tokenizer, options, weights=False)
    return load_tokenizer(folder, options.tokenizer_mode, options.chat_template)


def open_checkpoint(folder: Path, options: EngineOptions) -> Checkpoint:
    return Checkpoint(_layout(options).weight_files(folder))


def read_config(folder: Path, options: EngineOptions) -> tuple[Settings, Family]:
    path = _layout(options).config_file(folder)
    if not path.is_file() and (folder / ADAPTER_CONFIG).is_file():
        raise ModelError(f"{folder} holds an adapter, and no model. {MERGE_THE_ADAPTER}")
    config = Settings.read(path)
    config.require("transformers_weights", "model.safetensors", "model.safetensors.index.json")
    if path.name == MISTRAL_CONFIG:
        config = mistral.hf_config(config)
    config = config.overridden(options.hf_overrides or {})
    family = find_family(config)
    if (quantization := config.section("quantization_config")).values:
        # The first bitsandbytes configs named no method.
        is_early = {"load_in_4bit", "load_in_8bit"} & quantization.values.keys()
        method = quantization.get(
            "quant_method", "bitsandbytes" if is_early else "an unknown method"
        )
        if method != "bitsandbytes":
            raise ModelError(f"{folder} is quantized with {method}; only bitsandbytes is supported")
    return config, family


def load_model(
    family: Family,
    config: Settings,
    checkpoint: Checkpoint,
    ops: Ops,
    budget: MemoryBudget,
    options: EngineOptions,
    sharding: Sharding,
) -> Model:
    quantization, quantizer, remedy = options.quantization, None, "Use a smaller model"
    if quantization == "w8a8" and checkpoint.is_quantized:
        raise ModelError("quantization='w8a8' needs 16-bit weights, and these are quantized")
    if options.slim_weights and (quantization or checkpoint.is_quantized):
        raise ModelError("slim_weights is for 16-bit weights, and these are quantized")
    # A quantized checkpoint has left its other layers in 16 bits on purpose.
    if quantization and not checkpoint.is_quantized:
        quantizer = Quantizer(
            ops,
            {name: t.shape for name, t in checkpoint.plain_tensors().items()},
            to_bytes=quantization == "w8a8",
        )
    elif not checkpoint.is_quantized:
        remedy += ", or quantization='bitsandbytes'"
    remedy += ", or dtype='bfloat16'" if ops.precision == "float32" else ""
    form = "their quantized form" if quantizer or checkpoint.is_quantized else ops.precision
    share = "a rank's share of " if sharding.size > 1 else ""
    spend = partial(
        budget.spend,
        purpose=f"{share}the model's {checkpoint.parameters:,} weights in {form}",
        remedy=remedy,
    )
    spend(even_share := checkpoint.memory_bytes(ops.precision, quantizer) // sharding.size)
    slim = decoder_scopes(checkpoint) if options.slim_weights else ()
    with budget.guard("the weights", remedy), quantizer or nullcontext():
        model = family.build(config, Weights(checkpoint, ops, quantizer, sharding, slim))
    checkpoint.require_all_used()
    spend(max(0, sharding.held_bytes - even_share))
    return model
