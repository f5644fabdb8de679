"""From options to a checkpoint's config, tokenizer and tensors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from foveal.errors import InputError, ModelError
from foveal.hub import download as hub
from foveal.hub import layout
from foveal.hub.layout import ADAPTER_CONFIG, MISTRAL_CONFIG, MISTRAL_TOKENIZER, Layout
from foveal.hub.settings import Settings
from foveal.models import BUILT_IN, ENCODERS, HEADLESS, find_family, registered
from foveal.models.base import Family
from foveal.models.files import ModelFiles
from foveal.models.pooling import read_pooling
from foveal.models.processor import Processor
from foveal.options import EngineOptions
from foveal.prompts.tokenizer import Tokenizer, load_tokenizer
from foveal.weights import mistral
from foveal.weights.adapter import MERGE
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.dummy import dummy_checkpoint
from foveal.weights.gguf.model import is_gguf, open_gguf, read_settings
from foveal.weights.quant import find_reader, read_method, with_side_file
from foveal.weights.source import Weights
from foveal.worker.loading import check_quantization, require_memory
from foveal.worker.weights_plan import checkpoint_of_config, checkpoint_of_gguf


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

    require_memory(checkpoint_of_config(config, build), family.not_held, options)


def _vet_gguf(parts: Mapping[str, hub.Remote], options: EngineOptions) -> None:
    require_memory(checkpoint_of_gguf(parts), (), options)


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
    check_quantization(config, options.quantization, stored)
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
