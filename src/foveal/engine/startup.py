"""From options to the loaded parts of an engine. Cheap checks come before the weights."""

import logging
import os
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
from foveal.options import EngineOptions
from foveal.prompts.images import PromptImages
from foveal.prompts.processor import PromptProcessor
from foveal.prompts.tokenizer import Tokenizer
from foveal.runner.encoder import Encoder
from foveal.runner.runner import Limits, Runner
from foveal.weights import hub
from foveal.weights.checkpoint import Checkpoint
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
    ops = open_backend(options.backend, _precision(options.dtype), _threads(options))
    locate = partial(hub.locate, cache_dir=options.download_dir, token=options.hf_token)
    folder = locate(options.model, options.revision, vet=partial(_read_config, options=options))
    config, family = _read_config(folder, options)
    tokenizer_folder = folder
    if options.tokenizer and options.tokenizer != options.model:
        tokenizer_folder = locate(options.tokenizer, weights=False)
    tokenizer = Tokenizer(tokenizer_folder, options.chat_template)
    sampling_defaults = read_sampling_defaults(folder, options)
    processor = family.processor(config, folder) if family.processor else None
    if processor is None and options.mm_processor_kwargs:
        raise InputError("mm_processor_kwargs were given, but this model takes no images")

    budget = MemoryBudget(options)
    model = _load_model(family, config, folder, ops, budget)
    decoder = model.decoder
    images, encoder, embeddings = None, None, 0
    if processor and model.encode:
        images = PromptImages(processor, tokenizer, decoder.width, options)
        encoder = Encoder(ops, model.encode)
        embeddings = _plan_images(images, encoder, decoder, budget)

    tokens = options.max_num_batched_tokens
    sequences = min(options.max_num_seqs, tokens)
    limits = Limits(tokens, sequences, _max_length(options, decoder), blocks=1)
    step_bytes = Runner(ops, decoder, limits).memory_bytes
    budget.spend(step_bytes, "one step", "Lower max_num_batched_tokens or max_num_seqs")
    blocks, length = budget.plan_kv(ops.kv_block_bytes(decoder.kv_shape), limits.length)

    eos_ids = read_eos_ids(folder, config, tokenizer.eos_token_id)
    return Parts(
        prompts=PromptProcessor(tokenizer, images, decoder.vocab_size, length),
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


def _precision(dtype: str) -> Precision:
    if dtype == "float16":
        logger.warning("float16 runs as bfloat16 on a CPU")
    return "float32" if dtype == "float32" else "bfloat16"


def _threads(options: EngineOptions) -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    from_environment = int(requested) if requested.isdecimal() else None
    return options.num_threads or from_environment or host.usable_cores()


def _read_config(folder: Path, options: EngineOptions) -> tuple[Settings, Family]:
    config = Settings.read(folder / "config.json").overridden(options.hf_overrides or {})
    family = find_family(config)
    if (quantization := config.section("quantization_config")).values:
        method = quantization.get("quant_method", "an unknown method")
        raise ModelError(f"{folder} is quantized with {method}, which is not supported")
    return config, family


def _load_model(
    family: Family, config: Settings, folder: Path, ops: Ops, budget: MemoryBudget
) -> Model:
    checkpoint = Checkpoint(folder)
    budget.spend(
        checkpoint.parameters * BYTES_PER_VALUE[ops.precision],
        f"the model's {checkpoint.parameters:,} weights in {ops.precision}",
        "Use a smaller model" + (", or dtype='bfloat16'" if ops.precision == "float32" else ""),
    )
    model = family.build(config, Weights(checkpoint, ops))
    checkpoint.require_all_used()
    return model


def _plan_images(
    images: PromptImages, encoder: Encoder, decoder: Decoder, budget: MemoryBudget
) -> int:
    """Sets memory aside for the costliest image, and returns how many embeddings to cache."""
    if (item := images.costliest) is None:
        return 0
    embedding_bytes = 4 * decoder.width
    embeddings = max(EMBEDDING_CACHE_BYTES // embedding_bytes, images.slots(item))
    size = encoder.memory_bytes(item) + item.nbytes + embeddings * embedding_bytes
    budget.spend(
        size + images.loader.cache.capacity,
        "the largest image and the image caches",
        "Lower mm_processor_cache_gb, or the image size in mm_processor_kwargs",
    )
    return embeddings


def _max_length(options: EngineOptions, decoder: Decoder) -> int:
    if not isinstance(options.max_model_len, int):
        return decoder.context_length
    if options.max_model_len > decoder.context_length:
        raise InputError(
            f"max_model_len is {options.max_model_len}, "
            f"but the model's context is {decoder.context_length} tokens"
        )
    return options.max_model_len
