"""One rank's part of the model: its weights, its KV cache and its tower."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from foveal.backends.ops import Ops
from foveal.media.views import View
from foveal.models import FAMILIES
from foveal.models.base import Family
from foveal.options import EngineOptions
from foveal.parallel.rank import Rank, portable
from foveal.parallel.sharded_ops import sharded
from foveal.utils.arrays import Floats
from foveal.weights.source import Sharding
from foveal.worker.devices import open_gpu_ops, open_ops, thread_count
from foveal.worker.embeddings import Embeddings, Encoded, Host, Place
from foveal.worker.loading import load_model, locate_model, open_checkpoint, read_config
from foveal.worker.memory import GpuBudget, MediaNeeds, MemoryBudget
from foveal.worker.runner import Chunk, ChunkResult, Runner, RunnerConfig
from foveal.worker.tower import Tower

# Ranks with towers of their own work by the clock, or each turn would wait for the slowest.
TURN_SECONDS = 0.06
PIECE_FLOPS = 4e8  # For each thread, between two looks at the clock.

# What takes memory, and what to do if there is too little.
MEDIA = (
    "the largest image or video and the media caches",
    "Lower mm_processor_cache_gb, or the size in mm_processor_kwargs or limit_mm_per_prompt",
)
STEP = "one step", "Lower max_num_batched_tokens or max_num_seqs, or on a GPU set enforce_eager"
CACHE = "the KV cache", "Lower gpu_memory_utilization or kv_cache_memory_bytes"


class ModelInfo(NamedTuple):
    """What an engine must know of a model that may be in other processes."""

    width: int
    vocab_size: int
    context_length: int
    default_length: int
    flops_per_token: float
    has_tower: bool
    threads: int


class ViewTask(NamedTuple):
    """A view of an item."""

    key: str
    view: int


class ViewProgress(NamedTuple):
    flops: float = 0
    rows: int | None = None  # Of its embeddings, once the view is finished.
    error: Exception | None = None


class Worker(Rank):
    """Start-up calls `load`, `plan` and `open`, in that order."""

    _ops: Ops | None = None

    def progress(self) -> int:
        return self._ops.progress() if self._ops else 0

    def load(
        self, options: EngineOptions, folder: Path | None, families: Mapping[str, Family | str]
    ) -> ModelInfo:
        """With no folder, it finds the model on its own host."""
        FAMILIES.update(families)
        own, place, self._budget = self._open_device(options)
        self._ops = ops = sharded(own, self.group)
        folder = folder or locate_model(options)
        config, family = read_config(folder, options)
        checkpoint, sharding = open_checkpoint(folder, options), Sharding()
        self._splits_towers = options.mm_encoder_tp_mode == "weights"
        if self.group:
            sharding = Sharding(self.group.rank, self.group.size, self._splits_towers)
        model = load_model(family, config, checkpoint, ops, self._budget, options, sharding)
        self._decoder = d = model.decoder
        self._kv_shape = d.kv_shape._replace(kv_heads=sharding.kv_heads or d.kv_shape.kv_heads)
        self._embeddings = Embeddings(place, d.width, None if self._splits_towers else self.group)
        if model.encode:
            self.tower = Tower(ops, model.encode)
        sizes = d.width, d.vocab_size, d.context_length, d.default_length, d.flops_per_token
        self._weight_bytes = sharding.held_bytes
        self._threads = thread_count(options)
        return ModelInfo(*sizes, bool(model.encode), self._threads)

    def weight_bytes(self) -> int:
        return self._weight_bytes

    def plan(self, limits: RunnerConfig, media: MediaNeeds | None) -> RunnerConfig:
        """The limits that fit, once the largest step and item have their memory."""
        assert self._ops
        budget = self._budget
        self._decoder.set_max_length(self._ops, limits.length)
        with budget.guard(*MEDIA):
            media_bytes = budget.media_bytes(self.tower, media) if media else 0
        with budget.guard(*STEP):
            step_bytes = budget.step_bytes(partial(self._new_runner, limits))
        budget.recount()
        budget.spend(media_bytes, *MEDIA)
        budget.spend(step_bytes, *STEP)
        screen = (
            self._decoder.vocab_size
            * self._decoder.width
            // (self.placement.size if self.placement else 1)
        )
        screens = limits.screens_head and budget.spend_if_ample(screen)
        blocks, length = budget.plan_kv(self._ops.kv_block_bytes(self._kv_shape), limits.length)
        return limits._replace(blocks=blocks, length=length, screens_head=screens)

    def open(self, limits: RunnerConfig) -> None:
        with self._budget.guard(*CACHE):
            self._runner = self._new_runner(limits)

    def run(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        results = self._runner.run(chunks)
        return results if self._is_first else []  # Every rank has the same.

    def commit_block(self, block: int) -> int:
        return self._runner.commit_block(block)

    def begin_view(self, task: ViewTask | None, view: View | None) -> None:
        self._task = task
        self.tower.begin(view)

    def is_view_ready(self) -> bool:
        return self.tower.is_ready()

    def advance_view(self, flops: float) -> ViewProgress:
        try:
            if self.group and not self._splits_towers:
                advance = self.tower.advance_for(TURN_SECONDS, PIECE_FLOPS * self._threads)
            else:
                advance = self.tower.advance(flops)
            if advance.embeddings is None or self._task is None:
                return ViewProgress(advance.flops)
            self._embeddings.keep_view(*self._task, advance.embeddings)
            return ViewProgress(advance.flops, len(advance.embeddings))
        except Exception as error:  # As a value, since the other ranks' views are not to blame.
            return ViewProgress(error=portable(error) if self.placement else error)

    def gather_views(self, key: str, views: Sequence[Encoded]) -> None:
        self._embeddings.gather(key, views)

    def put_embeddings(self, key: str, values: Floats) -> None:
        self._embeddings.put(key, values)

    def read_embeddings(self, key: str) -> Floats:
        return self._embeddings.read(key)

    def drop_embeddings(self, keys: Collection[str]) -> None:
        self._embeddings.drop(keys)

    def _open_device(self, options: EngineOptions) -> tuple[Ops, Place, MemoryBudget]:
        if options.device != "cuda":
            return open_ops(options), Host(), MemoryBudget(options, self.placement)
        ops = open_gpu_ops(options, (self.placement.hardware.gpu if self.placement else None) or 0)
        return ops, ops.gpu, GpuBudget(options, ops.gpu)

    def _new_runner(self, limits: RunnerConfig) -> Runner:
        assert self._ops
        return Runner(self._ops, self._decoder, self._kv_shape, limits, self._embeddings)

    @property
    def _is_first(self) -> bool:
        return not (self.group and self.group.rank)
