"""From options to the loaded parts of an engine. Cheap checks come before the weights."""

import logging
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from foveal import host
from foveal.backends import open_backend
from foveal.backends.ops import BYTES_PER_VALUE, Ops, Precision
from foveal.engine.generation_config import read_eos_ids, read_sampling_defaults
from foveal.engine.memory import MemoryBudget
from foveal.engine.request import Rules
from foveal.engine.scheduler import Capacity
from foveal.errors import InputError, ModelError
from foveal.models import find_family
from foveal.models.base import Decoder, Family, Model
from foveal.models.files import ModelFiles
from foveal.options import EngineOptions
from foveal.prompts.media import PromptMedia
from foveal.prompts.processor import PromptProcessor
from foveal.prompts.tokenizer import load_tokenizer
from foveal.runner.encoder import Encoder
from foveal.runner.runner import Limits, Runner
from foveal.weights import hub, mistral
from foveal.weights.bitsandbytes.nf4 import Quantizer
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.layout import MISTRAL_CONFIG, Layout
from foveal.weights.settings import Settings
from foveal.weights.source import Weights

logger = logging.getLogger("foveal")

EMBEDDING_CACHE_BYTES = 128 << 20


class Parts(NamedTuple):
    prompts: PromptProcessor
    rules: Rules
    sampling_defaults: dict[str, Any]
    capacity: Capacity
    runner: Runner
    encoder: Encoder | None
    encoder_flops: float  # Per step.


def start(options: EngineOptions) -> Parts:
    ops = open_ops(options)
    folder = locate_model(options)
    config, family = read_config(folder, options)
    tokenizer_folder = folder
    if options.tokenizer and options.tokenizer != options.model:
        tokenizer_folder = _locate(options.tokenizer, options, weights=False)
    tokenizer = load_tokenizer(tokenizer_folder, options.tokenizer_mode, options.chat_template)
    sampling_defaults = read_sampling_defaults(folder, options)
    processor = (
        family.processor(ModelFiles(config, folder, tokenizer)) if family.processor else None
    )
    if processor is None and options.mm_processor_kwargs:
        raise InputError("mm_processor_kwargs were given, but this model takes no images")

    budget = MemoryBudget(options)
    checkpoint = Checkpoint(read_layout(options).weight_files(folder))
    model = _load_model(family, config, checkpoint, ops, budget, bool(options.quantization))
    decoder = model.decoder
    media, encoder, embeddings = None, None, 0
    if processor and model.encode:
        media = PromptMedia(processor, tokenizer, decoder.width, options)
        encoder = Encoder(ops, model.encode)
        embeddings = _plan_media(media, encoder, decoder, budget)

    tokens = options.max_num_batched_tokens
    sequences = min(options.max_num_seqs, tokens)
    limits = Limits(tokens, sequences, _max_length(options, decoder), blocks=1)
    decoder.set_max_length(ops, limits.length)
    step_bytes = Runner(ops, decoder, limits).memory_bytes
    budget.spend(step_bytes, "one step", "Lower max_num_batched_tokens or max_num_seqs")
    blocks, length = budget.plan_kv(ops.kv_block_bytes(decoder.kv_shape), limits.length)

    eos_ids = read_eos_ids(folder, config, tokenizer, family)
    return Parts(
        prompts=PromptProcessor(tokenizer, media, decoder.vocab_size, length),
        rules=Rules(
            tokenizer,
            frozenset(id_ for id_ in eos_ids if 0 <= id_ < decoder.vocab_size),
            decoder.vocab_size,
            length,
            options.max_logprobs,
        ),
        sampling_defaults=sampling_defaults,
        capacity=Capacity(tokens, sequences, blocks, embeddings, options.enable_prefix_caching),
        runner=Runner(ops, decoder, Limits(tokens, sequences, length, blocks)),
        encoder=encoder,
        # The tower gets as much of a step as the decoder does.
        encoder_flops=tokens * decoder.flops_per_token,
    )


def open_ops(options: EngineOptions) -> Ops:
    return open_backend(options.backend, _precision(options.dtype), _threads(options))


def _precision(dtype: str) -> Precision:
    if dtype == "float16":
        logger.warning("float16 runs as bfloat16 on a CPU")
    return "float32" if dtype == "float32" else "bfloat16"


def _threads(options: EngineOptions) -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    from_environment = int(requested) if requested.isdecimal() else None
    return options.num_threads or from_environment or host.usable_cores()


def read_layout(options: EngineOptions) -> Layout:
    return Layout(options.config_format, options.tokenizer_mode, options.load_format)


def _locate(name: str, options: EngineOptions, **keywords: Any) -> Path:
    cache, token = options.download_dir, options.hf_token
    return hub.locate(name, cache_dir=cache, token=token, layout=read_layout(options), **keywords)


def locate_model(options: EngineOptions) -> Path:
    vet = partial(read_config, options=options)
    return _locate(options.model, options, revision=options.revision, vet=vet)


def read_config(folder: Path, options: EngineOptions) -> tuple[Settings, Family]:
    path = read_layout(options).config_file(folder)
    config = Settings.read(path)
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


def _load_model(
    family: Family,
    config: Settings,
    checkpoint: Checkpoint,
    ops: Ops,
    budget: MemoryBudget,
    quantizes: bool,
) -> Model:
    quantizer, remedy = None, "Use a smaller model"
    # A quantized checkpoint has left its other layers in 16 bits on purpose.
    if quantizes and not checkpoint.is_quantized:
        quantizer = Quantizer(
            ops, {name: t.shape for name, t in checkpoint.plain_tensors().items()}
        )
    elif not checkpoint.is_quantized:
        remedy += ", or quantization='bitsandbytes'"
    form = "their quantized form" if quantizer or checkpoint.is_quantized else ops.precision
    budget.spend(
        checkpoint.memory_bytes(BYTES_PER_VALUE[ops.precision], quantizer),
        f"the model's {checkpoint.parameters:,} weights in {form}",
        remedy + (", or dtype='bfloat16'" if ops.precision == "float32" else ""),
    )
    with quantizer or nullcontext():
        model = family.build(config, Weights(checkpoint, ops, quantizer))
    checkpoint.require_all_used()
    return model


def _plan_media(
    media: PromptMedia, encoder: Encoder, decoder: Decoder, budget: MemoryBudget
) -> int:
    """Sets memory aside for the costliest item, and returns how many embeddings to cache."""
    if not (items := media.costliest()):
        return 0
    embedding_bytes = 4 * decoder.width
    embeddings = max(EMBEDDING_CACHE_BYTES // embedding_bytes, *(slots for _, slots in items))
    size = max(encoder.memory_bytes(item) + item.nbytes for item, _ in items)
    budget.spend(
        size + embeddings * embedding_bytes + media.loader.cache.capacity,
        "the largest image or video and the media caches",
        "Lower mm_processor_cache_gb, or the size in mm_processor_kwargs or limit_mm_per_prompt",
    )
    return embeddings


def _max_length(options: EngineOptions, decoder: Decoder) -> int:
    if not isinstance(options.max_model_len, int):
        return decoder.default_length
    if options.max_model_len > decoder.context_length:
        raise InputError(
            f"max_model_len is {options.max_model_len}, "
            f"but the model's context is {decoder.context_length} tokens"
        )
    return options.max_model_len
