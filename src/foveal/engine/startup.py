"""From options to the loaded parts of an engine. Cheap checks come before the weights."""

from typing import Any, NamedTuple

from foveal.engine.generation_config import read_eos_ids, read_sampling_defaults
from foveal.engine.loading import (
    load_model,
    locate_model,
    open_checkpoint,
    open_ops,
    open_tokenizer,
    read_config,
)
from foveal.engine.memory import MemoryBudget
from foveal.engine.request import Rules
from foveal.engine.scheduler import Capacity
from foveal.errors import InputError
from foveal.models.base import Decoder
from foveal.models.files import ModelFiles
from foveal.options import EngineOptions
from foveal.prompts.media import PromptMedia
from foveal.prompts.processor import PromptProcessor
from foveal.runner.encoder import Encoder
from foveal.runner.runner import Limits, Runner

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
    tokenizer = open_tokenizer(folder, options)
    sampling_defaults = read_sampling_defaults(folder, options)
    processor = (
        family.processor(ModelFiles(config, folder, tokenizer)) if family.processor else None
    )
    if processor is None and options.mm_processor_kwargs:
        raise InputError("mm_processor_kwargs were given, but this model takes no images")

    budget = MemoryBudget(options)
    checkpoint = open_checkpoint(folder, options)
    model = load_model(family, config, checkpoint, ops, budget, bool(options.quantization))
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
