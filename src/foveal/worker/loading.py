"""From options to a checkpoint's config, tokenizer and model."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from foveal.backends.ops import Ops, Precision
from foveal.errors import ModelError
from foveal.hub import download as hub
from foveal.hub.layout import ADAPTER_CONFIG, MISTRAL_CONFIG, Layout
from foveal.hub.settings import Settings
from foveal.models import BUILT_IN, ENCODERS, HEADLESS, find_family, registered
from foveal.models.base import Family, Model
from foveal.models.decoders.draft_head import DraftHead
from foveal.models.files import ModelFiles
from foveal.models.pooling import read_pooling
from foveal.models.processor import Processor
from foveal.options import EngineOptions
from foveal.prompts.tokenizer import Tokenizer, load_tokenizer
from foveal.utils.notices import warn_once
from foveal.weights import mistral
from foveal.weights.adaptable import AdaptableLayers
from foveal.weights.adapter import MERGE
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.dry_run import blank_weights
from foveal.weights.dummy import dummy_checkpoint
from foveal.weights.gguf.model import is_gguf, open_gguf, read_settings
from foveal.weights.quant import find_reader, read_method, with_side_file
from foveal.weights.quant.in_flight import METHODS, Quantizer
from foveal.weights.source import Sharding, Weights
from foveal.worker.memory import MemoryBudget

logger = logging.getLogger("foveal")


def _layout(options: EngineOptions) -> Layout:
    weights = "gguf" if options.quantization == "gguf" else options.load_format
    return Layout(options.config_format, options.tokenizer_mode, weights)


def _locate(name: str, options: EngineOptions, **keywords: Any) -> Path:
    cache, token = options.download_dir, options.hf_token
    return hub.locate(name, cache_dir=cache, token=token, layout=_layout(options), **keywords)


def locate_model(options: EngineOptions, weights_only: bool = False) -> Path:
    """Whatever the small files would be refused for is found before the weights are fetched."""
    vet = partial(read_config if weights_only else _vet, options=options)
    needs_weights = options.load_format != "dummy"
    return _locate(
        options.model, options, revision=options.revision, weights=needs_weights, vet=vet
    )


def locate_base(options: EngineOptions) -> tuple[EngineOptions, Path, Path | None]:
    """The model's options and place, and the place of an adapter that was named in its stead."""
    if not _layout(options).is_adapter(folder := locate_model(options)):
        return options, folder, None
    config = Settings.read(folder / ADAPTER_CONFIG)
    if not (base := config.get("base_model_name_or_path", "")):
        raise ModelError(
            f"the adapter {folder} names no base model: load that, and give a lora_request"
        )
    options = replace(
        options, model=base, revision=config.get("revision", "") or None, enable_lora=True
    )
    try:
        return options, locate_model(options), folder
    except ModelError as error:
        raise ModelError(
            f"the base model of the adapter {folder} was not found: {error}"
        ) from error


def _vet(folder: Path, options: EngineOptions) -> None:
    config, family, *_ = read_small_files(folder, options)
    read_pooling(folder, config, family, options)
    if (
        registered(config).items() & (BUILT_IN | HEADLESS | ENCODERS).items()
    ):  # A plug-in may need its tensors' values.
        family.build(config, blank_weights())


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
            "beside it. To use it, ask for it as a request's adapter",
            *(folder, ADAPTER_CONFIG),
        )


def open_tokenizer(model_folder: Path, options: EngineOptions) -> Tokenizer:
    folder = model_folder
    if options.tokenizer_revision or options.tokenizer not in (None, "", options.model):
        name, revision = options.tokenizer or options.model, options.tokenizer_revision
        folder = _locate(name, options, revision=revision, weights=False)
    return load_tokenizer(folder, options.tokenizer_mode, options.chat_template)


def open_checkpoint(folder: Path, options: EngineOptions) -> Checkpoint:
    if options.load_format == "dummy":
        config, family = read_config(folder, options)
        if is_gguf(folder) or read_method(config):
            raise ModelError(
                "load_format='dummy' makes 16-bit weights, and this config is not for those"
            )
        return dummy_checkpoint(partial(family.build, config))
    if is_gguf(folder):
        return Checkpoint(folder, open_gguf(folder).tensors())
    reader = find_reader(read_config(folder, options)[0])
    return Checkpoint.of_safetensors(_layout(options).weight_files(folder), reader)


def read_config(folder: Path, options: EngineOptions) -> tuple[Settings, Family]:
    is_file = is_gguf(folder)
    config = read_settings(folder, "config.json") if is_file else _folder_config(folder, options)
    config = config.overridden(options.hf_overrides or {})
    family = find_family(config)
    find_reader(config)
    stored = read_method(config)
    if is_file and (options.quantization == "gguf" or open_gguf(folder).is_quantized):
        stored = "gguf"
    _check_quantization(config, options.quantization, stored)
    return config, family


def _folder_config(folder: Path, options: EngineOptions) -> Settings:
    path = _layout(options).config_file(folder)
    if _layout(options).is_adapter(folder):
        raise ModelError(f"{folder} holds an adapter, and no model. {MERGE}")
    config = Settings.read(path)
    config.require("transformers_weights", "model.safetensors", "model.safetensors.index.json")
    if path.name == MISTRAL_CONFIG:
        config = mistral.hf_config(config)
    return with_side_file(config, folder)


def _check_quantization(config: Settings, asked: str | None, stored: str | None) -> None:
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


def load_model(
    family: Family,
    config: Settings,
    checkpoint: Checkpoint,
    ops: Ops,
    budget: MemoryBudget,
    options: EngineOptions,
    sharding: Sharding,
    adaptable: AdaptableLayers | None = None,
    is_headless: bool = False,
) -> Model:
    quantization, quantizer = None if options.quantization == "gguf" else options.quantization, None
    if checkpoint.is_quantized:  # Its config may not have said so.
        _check_quantization(config, quantization, read_method(config) or "bitsandbytes")
    if options.quantize_activations and not (quantization or checkpoint.is_quantized):
        raise ModelError("quantize_activations needs quantized weights: add quantization='w8a16'")
    # A quantized checkpoint has left its other layers in 16 bits on purpose.
    if quantization in METHODS and not checkpoint.is_quantized:
        quantizer = _quantizer(checkpoint, ops, quantization)

    def size(precision: Precision, quantizer: Quantizer | None) -> int:
        return checkpoint.memory_bytes(precision, quantizer, family.not_held) // sharding.size

    remedy, even_share = "Use a smaller model", size(ops.precision, quantizer)
    if even_share > budget.left:
        forms = {"dtype='bfloat16'": size("bfloat16", quantizer)}
        for method in () if checkpoint.is_quantized else METHODS:
            forms[f"quantization={method!r}"] = size(
                "bfloat16", _quantizer(checkpoint, ops, method)
            )
        remedy = budget.advise({form: n for form, n in forms.items() if n < even_share}) + remedy
    form = "their quantized form" if quantizer or checkpoint.is_quantized else ops.precision
    share = "a rank's share of " if sharding.size > 1 else ""
    spend = partial(
        budget.spend,
        purpose=f"{share}the model's {checkpoint.parameters:,} weights in {form}",
        remedy=remedy,
    )
    spend(even_share)
    is_exact = ops.precision == "float32" or options.device == "cuda"
    rounds = False if is_exact else options.quantize_activations
    has_int8_towers = bool(options.mm_encoder_quantization and family.processor)
    if has_int8_towers:
        ops.use_int8_scores()
    elif options.mm_encoder_quantization:
        warn_once("%s has no effect: this model has no vision tower", "mm_encoder_quantization")
    weights = Weights(
        checkpoint,
        ops,
        quantizer,
        sharding,
        rounds_inputs=rounds,
        adaptable=adaptable,
        has_int8_towers=has_int8_towers,
        is_headless=is_headless,
    )
    remedy += "" if quantizer or checkpoint.is_quantized else ", or quantization='w4a16'"
    with budget.guard("the weights", remedy), quantizer or nullcontext():
        model = _build(family, config, weights, options.has_draft_head)
    checkpoint.require_all_used()
    spend(max(0, sharding.held_bytes - even_share))
    return model


def _build(family: Family, config: Settings, weights: Weights, has_draft_head: bool) -> Model:
    if not has_draft_head:
        return family.build(config, weights)
    own = weights.checkpoint.set_aside("mtp.")  # Otherwise the family would skip them.
    model = family.build(config, weights)
    head = DraftHead(model.decoder, replace(weights, checkpoint=own, adaptable=None) / "mtp")
    own.require_all_used()
    return replace(model, draft_head=head)


def _quantizer(checkpoint: Checkpoint, ops: Ops, method: str) -> Quantizer:
    return Quantizer(ops, {name: t.shape for name, t in checkpoint.plain_tensors().items()}, method)
