"""A step in two calls, neither of which waits for it, so that the device is never left idle."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np

from foveal.backends.backend import Backend, Draw, OverlappingBackend
from foveal.backends.ops import Tensor
from foveal.models.base import Model
from foveal.worker.chunk import Chunk, ChunkResult, RunnerConfig
from foveal.worker.embeddings import Embeddings
from foveal.worker.kv_layout import KVLayout
from foveal.worker.runner import Runner


class OverlappingRunner(Runner):
    """A chunk's token id -1 - i stands for the token of the step before's draw i."""

    def __init__(
        self,
        ops: Backend,
        model: Model,
        layout: KVLayout,
        config: RunnerConfig,
        embeddings: Embeddings,
    ) -> None:
        self._overlapping = cast(OverlappingBackend, ops)
        self._drawn = ops.tensor(np.zeros(config.draws, np.int32))
        self._collect: Callable[[], list[ChunkResult]] = list
        # A screened head would find its tokens without putting them in `_drawn`.
        super().__init__(ops, model, layout, config._replace(screens_head=False), embeddings)

    def begin(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        """Starts the decoder on the chunks, if there are any, and waits for the step before."""
        collect, self._collect = self._collect, list
        if chunks:
            self._hidden, self._last = self._replay(chunks)
        return collect()

    def draw(self, chunks: Sequence[Chunk]) -> None:
        """Starts the draws of the step that has begun. A chunk has one at most."""
        if any(chunk.top_logprobs is not None or chunk.following_ids for chunk in chunks):
            # Logprobs need the host, and would otherwise have to wait behind the next step.
            self._collect = self._results(chunks, self._hidden, self._last).copy
            return
        wait: Callable[[], np.ndarray] = partial(np.empty, 0)
        if drawing := [chunk for chunk in chunks if chunk.draws]:
            wait = self._overlapping.sample_later(*self._logits(self._last, drawing), self._drawn)

        def collect() -> list[ChunkResult]:
            tokens = iter(wait().tolist())
            return [ChunkResult([next(tokens)] if chunk.draws else []) for chunk in chunks]

        self._collect = collect

    def _forward(self, ops: Backend, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        token_ids, *others = tensors
        return super()._forward(ops, self._overlapping.with_drawn(token_ids, self._drawn), *others)

    def _draw(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        tokens: list[int] = self._overlapping.sample_later(logits, draws, self._drawn)().tolist()
        return tokens
