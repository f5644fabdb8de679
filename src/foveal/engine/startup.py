"""From options to the loaded parts of each replica. Cheap checks come before the weights."""

import math
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from foveal.constraints.grammars import Grammars
from foveal.engine.generation_config import (
    max_tokens_cap,
    own_recipe,
    read_eos_ids,
    read_sampling_defaults,
)
from foveal.engine.model_proposer import DraftPlan
from foveal.engine.view_dispatcher import ViewDispatcher
from foveal.errors import InputError
from foveal.hub import download as hub
from foveal.hub.settings import Settings
from foveal.models import registered
from foveal.models.pooling import Pooling, read_pooling
from foveal.options import EngineOptions
from foveal.parallel.executor import Executor
from foveal.parallel.launch import launched
from foveal.pooling_params import PoolingParams
from foveal.prompts.multimodal.media import PromptMedia
from foveal.prompts.pooling import PoolingPrompts
from foveal.prompts.processor import PromptProcessor
from foveal.prompts.tokenizer import Tokenizer
from foveal.requests.adapters import Adapters
from foveal.requests.builder import RequestBuilder
from foveal.requests.pooling import PoolingRules
from foveal.requests.rules import Rules
from foveal.scheduler.encoder_cache import SMALL_SHARE
from foveal.scheduler.scheduler import Capacity
from foveal.weights.gguf.model import is_gguf, open_gguf
from foveal.worker.chunk import RunnerConfig
from foveal.worker.devices import choose_device, requested_threads
from foveal.worker.memory import MediaNeeds
from foveal.worker.model_spec import (
    check_max_model_len,
    locate_base,
    locate_model,
    read_small_files,
)
from foveal.worker.tower import Outline
from foveal.worker.worker import ModelInfo, Worker

T = TypeVar("T")

STEP_TOKENS = {"cpu": 512, "cuda": 4096}
SEQUENCES = {"cpu": 64, "cuda": 256}
EMBEDDING_CACHE_BYTES = 128 << 20
WORKING_ITEMS = 4  # With the other caches off, no image is expected again, and this many suffice.
SLICE_FLOPS_PER_THREAD = 2e9  # 5 to 40 ms.
DRAFT_ROWS = 16  # A larger step is bound by its products, and a rejected draft is no longer free.
SAMPLE_TEXT = "The cat sat at a café in 1912.\n    return 猫"  # It tells tokenizers apart.


class Parts(NamedTuple):
    builder: RequestBuilder  # All replicas share it.
    capacity: Capacity
    executor: Executor
    views: ViewDispatcher | None
    encoder_flops: float  # The tower's budget for a step.
    slice_flops: float  # The tower's work between two looks at the clock.
    most_adapters: int
    overlaps: bool
    draft: DraftPlan | None


def start(options: EngineOptions) -> list[Parts]:
    device = choose_device(options)  # A missing GPU is reported before any download.
    options, folder, adapter = locate_base(options)
    options = replace(options, device=choose_device(options) if adapter else device)
    config, family, tokenizer, processor = read_small_files(folder, options)
    pooling, is_encoder = read_pooling(folder, config, family, options), family.task != "generate"
    if pooling and options.speculation:
        raise InputError("speculative_config is for a model that generates")
    sampling_defaults = read_sampling_defaults(folder, options)
    recipe = own_recipe(family, tokenizer)
    keeps = recipe and recipe.keeps_special_tokens and options.skip_special_tokens is None
    if keeps or options.skip_special_tokens is False:
        sampling_defaults["skip_special_tokens"] = False
    for name in ("mm_processor_kwargs", "media_io_kwargs", "max_image_tokens"):
        if processor is None and getattr(options, name):
            raise InputError(f"{name} was given, but this model takes no images")
    why_no_images = open_gguf(folder).why_no_images if is_gguf(folder) else ""
    orders = _loading_orders(options, folder, config)
    draft_orders = _draft_orders(options, tokenizer)

    with launched(Worker, options, requested_threads(options)) as executors:
        model = _on_every_rank(executors, Worker.load, *orders, pooling)[0]
        media, needs, embeddings = None, None, 0
        if processor and model.has_tower:
            media = PromptMedia(processor, tokenizer, model.width, options)
            needs, embeddings = _media_needs(media, model, options)

        tokens = options.max_num_batched_tokens or STEP_TOKENS[options.device]
        sequences = min(options.max_num_seqs or SEQUENCES[options.device], tokens)
        speculation = options.speculation
        draft_rows = min(tokens, max(DRAFT_ROWS, speculation.tokens + 1)) if speculation else 0
        draws, length = max(sequences, draft_rows), _max_length(options, model, pooling)
        asked = RunnerConfig(
            tokens + model.two_way_tokens,
            sequences,
            length,
            1,
            draws,
            screens_head=options.screened_head and not pooling,
            has_adapters=options.enable_lora,
        )
        draft = None
        if speculation and speculation.method != "ngram":
            size = _on_every_rank(executors, Worker.load_draft, *draft_orders)[0]
            # A sequence with a draft takes two of a step's rows at least.
            few = max(1, min(sequences, draft_rows // 2))
            own = RunnerConfig(tokens, few, length, 1, few, screens_head=asked.screens_head)
            own = _least(_on_every_rank(executors, Worker.plan_draft, own))
            parts = own, size, model.vocab_size, options.enable_prefix_caching
            draft = DraftPlan(speculation.tokens, options.has_draft_head, *parts)
            _on_every_rank(executors, Worker.open_draft, own)
        fitting = _least(_on_every_rank(executors, Worker.plan, asked, needs))
        _on_every_rank(executors, Worker.open, fitting)
        blocks, length = fitting.blocks, fitting.length

        size = model.vocab_size
        eos_ids = frozenset(
            i for i in read_eos_ids(folder, config, tokenizer, family) if 0 <= i < size
        )
        grammars = Grammars(tokenizer, size, eos_ids, options, family.splits_reasoning)
        ngrams = None if draft else speculation
        rules = Rules(tokenizer, eos_ids, size, length, options.max_logprobs, grammars, ngrams)
        prompts, pooling_rules = (
            PromptProcessor(tokenizer, media, size, length, why_no_images),
            None,
        )
        if pooling:
            prompts = PoolingPrompts(tokenizer, media, size, length, pooling)
            pooling_rules = PoolingRules(pooling, model.hidden_size, is_encoder)
            pooling_rules.checked(PoolingParams())
        locate = partial(hub.locate_adapter, cache_dir=options.download_dir, token=options.hf_token)
        adapters = Adapters(model.adaptable, locate, adapter)
    cap = max_tokens_cap(options, sampling_defaults)
    builder = RequestBuilder(
        prompts,
        rules,
        sampling_defaults,
        cap,
        options.seed,
        adapters,
        pooling_rules,
        options.scheduling_policy == "priority",
    )
    builder.ocr_recipe = recipe
    caches, windows = options.enable_prefix_caching and not is_encoder, fitting.windows
    sizes = tokens, fitting.sequences, blocks, embeddings
    capacity = Capacity(*sizes, caches, draft_rows, windows, fitting.states, model.two_way_tokens)
    ranks = options.tensor_parallel_size
    towers = ranks if options.mm_encoder_tp_mode == "data" else 1
    views = partial(ViewDispatcher, towers=towers, pauses_views=fitting.pauses_views)
    # The tower gets as much of a step as the decoder does.
    budgets = tokens * model.flops_per_token / ranks, SLICE_FLOPS_PER_THREAD * model.threads
    rest = *budgets, options.max_cpu_loras, model.overlaps, draft
    return [Parts(builder, capacity, e, views(e) if media else None, *rest) for e in executors]


def _loading_orders(options: EngineOptions, folder: Path, config: Settings) -> tuple[Any, ...]:
    """The arguments of `Worker.load`."""
    if options.distributed_executor_backend == "uni":
        return options, folder, {}
    families = registered(config)
    try:
        is_importable = b"__main__" not in pickle.dumps(families)
    except (pickle.PicklingError, AttributeError, TypeError):
        is_importable = False
    if not is_importable:
        raise InputError(
            f"other processes cannot import the family of {', '.join(families)}: "
            "put it in a module, and register it as 'module:NAME'"
        )
    if options.distributed_executor_backend == "mp":
        return options, folder, families
    is_local = hub.is_local(options.model)
    return replace(options, model=str(folder.absolute())) if is_local else options, None, families


def _draft_orders(
    options: EngineOptions, tokenizer: Tokenizer
) -> tuple[EngineOptions | None, Path | None]:
    """The arguments of `Worker.load_draft`."""
    if not (draft := options.for_draft_model()):
        return None, None
    folder = locate_model(draft)
    _, family, own, _ = read_small_files(folder, draft)
    if family.task != "generate":
        raise InputError(f"the draft model {draft.model} cannot generate")
    if own.encode(SAMPLE_TEXT, False) != tokenizer.encode(SAMPLE_TEXT, False):
        raise InputError(f"the draft model {draft.model} needs the tokenizer of {options.model}")
    if options.distributed_executor_backend != "ray":
        return draft, folder
    is_local = hub.is_local(draft.model)
    return replace(draft, model=str(folder.absolute())) if is_local else draft, None


def _least(plans: Sequence[RunnerConfig]) -> RunnerConfig:
    return RunnerConfig(*map(min, zip(*plans, strict=True)))


def _on_every_rank(
    executors: Sequence[Executor], method: Callable[..., T], *arguments: Any
) -> list[T]:
    if len(executors) == 1:
        return executors[0].call_all(method, *arguments)
    pool = ThreadPoolExecutor(len(executors))
    calls = [pool.submit(executor.call_all, method, *arguments) for executor in executors]
    pool.shutdown(wait=False)  # An error or an interrupt should not wait for the other replicas.
    return [result for call in calls for result in call.result()]


def _media_needs(
    media: PromptMedia, model: ModelInfo, options: EngineOptions
) -> tuple[MediaNeeds | None, int]:
    """The memory to set aside, and how many embeddings to cache."""
    if not (items := media.costliest()):
        return None, 0
    embedding_bytes = 4 * model.width
    costliest = math.ceil(max(slots for _, slots in items) / (1 - SMALL_SHARE))
    embeddings = max(EMBEDDING_CACHE_BYTES // embedding_bytes, costliest)
    if not (options.enable_prefix_caching or options.mm_processor_cache_gb):
        embeddings = min(embeddings, WORKING_ITEMS * costliest)
    largest = [
        (Outline.of(max(item.views, key=lambda view: view.pixels.size)), item.nbytes)
        for item, _ in items
    ]
    needs = MediaNeeds(largest, media.loader.cache.capacity, embeddings * embedding_bytes)
    return needs, embeddings


def _max_length(options: EngineOptions, model: ModelInfo, pooling: Pooling | None) -> int:
    if not isinstance(options.max_model_len, int):
        return min(model.default_length, pooling.max_length) if pooling else model.default_length
    check_max_model_len(options, model.context_length)
    return options.max_model_len
