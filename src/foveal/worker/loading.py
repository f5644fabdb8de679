"""From options to a checkpoint's config, tokenizer and model."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from foveal.backends.ops import Ops
from foveal.errors import InputError, ModelError
from foveal.hub import download as hub
from foveal.hub import layout
from foveal.hub.layout import ADAPTER_CONFIG, MISTRAL_CONFIG, MISTRAL_TOKENIZER, Layout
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
from foveal.weights.dry_run import NoOps
from foveal.weights.dummy import dummy_checkpoint
from foveal.weights.gguf.model import is_gguf, open_gguf, read_settings
from foveal.weights.quant import find_reader, read_method, with_side_file
from foveal.weights.quant.in_flight import METHODS
from foveal.weights.source import Sharding, Weights
from foveal.worker.devices import choose_device, gpu_bytes
from foveal.worker.memory import MemoryBudget, UnopenedGpuBudget
from foveal.worker.weights_plan import WeightsPlan, checkpoint_of_config, checkpoint_of_gguf


def _layout(options: EngineOptions) -> Layout:
    weights = "gguf" if options.quantization == "gguf" else options.load_format
    return Layout(options.config_format, options.tokenizer_mode, weights)


def _locate(name: str, options: EngineOptions, **keywords: Any) -> Path:
    cache, token = options.download_dir, options.hf_token
    return hub.locate(name, cache_dir=cache, token=token, layout=_layout(options), **keywords)


def locate_model(options: EngineOptions, weights_only: bool = False) -> Path:
    """Whatever the small files would be refused for is found before the weights are fetched."""
    checks = hub.Checks(
        partial(read_config if weights_only else _vet, options=options),
        partial(_vet_gguf, options=options),
        partial(_files_read, options=options),
    )
    needs_weights = options.load_format != "dummy"
    return _locate(
        options.model, options, revision=options.revision, weights=needs_weights, checks=checks
    )


def locate_base(options: EngineOptions) -> tuple[EngineOptions, Path, Path | None]:
    """The model's options and place, and the place of the adapter that every request gets."""
    if not _layout(options).is_adapter(folder := locate_model(options)):
        if not _applies_bundled_adapter(folder, options):
            return options, folder, None
        if not hub.is_local(options.model):
            hub.locate_adapter(options.model, options.download_dir, options.hf_token, folder.name)
        return replace(options, enable_lora=True), folder, folder
    config = Settings.read(folder / ADAPTER_CONFIG)
    if not (name := config.get("base_model_name_or_path", "")):
        raise ModelError(
            f"the adapter {folder} names no base model: load that, and give a lora_request"
        )
    options = replace(
        options, model=name, revision=config.get("revision", "") or None, enable_lora=True
    )
    try:
        base = locate_model(options)
    except ModelError as error:
        raise ModelError(
            f"the base model of the adapter {folder} cannot be loaded: {error}"
        ) from error
    if _applies_bundled_adapter(base, options):
        raise ModelError(f"the adapter {folder} cannot go on top of the one in {base}")
    return options, base, folder


def _applies_bundled_adapter(folder: Path, options: EngineOptions) -> bool:
    """Nothing tells a base model and its adapter from a merged model and a leftover."""
    has_adapter = _layout(options).has_bundled_adapter(folder)
    if has_adapter and not options.bundled_adapter:
        raise ModelError(
            f"{folder} has an adapter ({ADAPTER_CONFIG}) beside its weights. If they are its base, "
            "set bundled_adapter='apply'. If it is merged into them, set bundled_adapter='ignore'"
        )
    return has_adapter and options.bundled_adapter == "apply"


def _files_read(folder: Path, options: EngineOptions) -> list[str]:
    """Of the optional files, those that transformers asks for when it loads such a model."""
    if _layout(options).tokenizer_file(folder).name == MISTRAL_TOKENIZER:
        return ["generation_config.json"]
    config, family, tokenizer, processor = read_small_files(folder, options)
    pools = read_pooling(folder, config, family, options)
    names = [*layout.TOKENIZER_FILES, *(layout.POOLING_FILES if pools else layout.GENERATION_FILES)]
    if tokenizer.chat_template and not pools:  # The same template, in the newer place.
        names.remove("chat_template.jinja")
    if processor:
        names += layout.PROCESSOR_FILES
        names += ["video_preprocessor_config.json"] * ("video" in processor.placeholders)
    return names


def _vet(folder: Path, options: EngineOptions) -> None:
    config, family, *_ = read_small_files(folder, options)
    pools = bool(read_pooling(folder, config, family, options))
    if not registered(config).items() & (BUILT_IN | HEADLESS | ENCODERS).items():
        return  # A plug-in may need its tensors' values.

    def build(weights: Weights) -> None:
        model = family.build(config, replace(weights, is_headless=pools))
        check_max_model_len(options, model.decoder.context_length)

    _require_memory(checkpoint_of_config(config, build), family.not_held, options)


def _vet_gguf(parts: Mapping[str, hub.Remote], options: EngineOptions) -> None:
    _require_memory(checkpoint_of_gguf(parts), (), options)


def _require_memory(
    checkpoint: Checkpoint, not_held: Sequence[str], options: EngineOptions
) -> None:
    if options.distributed_executor_backend == "ray":  # Its ranks may be on larger hosts.
        return
    on_gpu = choose_device(options) == "cuda"
    budget = UnopenedGpuBudget(options, gpu_bytes()) if on_gpu else MemoryBudget(options)
    ops = cast(Ops, NoOps("float32" if options.dtype == "float32" else "bfloat16"))
    WeightsPlan(checkpoint, not_held, ops, budget, options, options.tensor_parallel_size)
    budget.spend_on_asked_kv()


def check_max_model_len(options: EngineOptions, context: int) -> None:
    if isinstance(options.max_model_len, int) and options.max_model_len > context:
        raise InputError(
            f"max_model_len is {options.max_model_len}, but the model's context is {context} tokens"
        )


def read_small_files(
    folder: Path, options: EngineOptions
) -> tuple[Settings, Family, Tokenizer, Processor | None]:
    config, family = read_config(folder, options)
    tokenizer = open_tokenizer(folder, options)
    files = ModelFiles(config, folder, tokenizer)
    return config, family, tokenizer, family.processor(files) if family.processor else None


def open_tokenizer(model_folder: Path, options: EngineOptions) -> Tokenizer:
    folder = model_folder
    if options.tokenizer_revision or options.tokenizer not in (None, "", options.model):
        name, revision = options.tokenizer or options.model, options.tokenizer_revision
        checks = hub.Checks(files_read=lambda _: [*layout.TOKENIZER_FILES, "chat_template.jinja"])
        folder = _locate(name, options, revision=revision, weights=False, checks=checks)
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
    _applies_bundled_adapter(folder, options)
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
    quantization = None if options.quantization == "gguf" else options.quantization
    if checkpoint.is_quantized:  # Its config may not have said so.
        _check_quantization(config, quantization, read_method(config) or "bitsandbytes")
    if options.quantize_activations and not (quantization or checkpoint.is_quantized):
        raise ModelError("quantize_activations needs quantized weights: add quantization='w8a16'")
    plan = WeightsPlan(checkpoint, family.not_held, ops, budget, options, sharding.size)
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
        plan.quantizer,
        sharding,
        rounds_inputs=rounds,
        adaptable=adaptable,
        has_int8_towers=has_int8_towers,
        is_headless=is_headless,
    )
    remedy = plan.remedy + ("" if plan.is_quantized else ", or quantization='w4a16'")
    with budget.guard("the weights", remedy), plan.quantizer or nullcontext():
        model = _build(family, config, weights, options.has_draft_head)
    checkpoint.require_all_used()
    plan.settle(sharding.held_bytes)
    return model


def _build(family: Family, config: Settings, weights: Weights, has_draft_head: bool) -> Model:
    if not has_draft_head:
        return family.build(config, weights)
    own = weights.checkpoint.set_aside("mtp.")  # Otherwise the family would skip them.
    model = family.build(config, weights)
    head = DraftHead(model.decoder, replace(weights, checkpoint=own, adaptable=None) / "mtp")
    own.require_all_used()
    return replace(model, draft_head=head)
