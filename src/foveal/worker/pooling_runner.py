"""One step of a model that embeds or scores: chunks in, a vector for each out."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from foveal.backends.backend import Backend
from foveal.errors import ModelError
from foveal.models.base import Model, Pooled
from foveal.models.pooling import Pooling
from foveal.worker.chunk import Chunk, ChunkResult, RunnerConfig
from foveal.worker.embeddings import Embeddings
from foveal.worker.kv_layout import KVLayout
from foveal.worker.runner import Runner


class PoolingRunner(Runner):
    def __init__(
        self,
        ops: Backend,
        model: Model,
        layout: KVLayout,
        config: RunnerConfig,
        embeddings: Embeddings,
        pooling: Pooling,
    ) -> None:
        if not isinstance(model.decoder, Pooled):
            raise ModelError("this model cannot embed, since it has no last_hidden_state")
        super().__init__(ops, model, layout, config, embeddings)
        self._last_hidden_state, self._pooling = model.decoder.last_hidden_state, pooling
        self._layers = model.after_pooling or [model.decoder.logits] * pooling.is_cross_encoder

    def run(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        """Each chunk is reduced by itself, so its vector's bits do not depend on the others."""
        ops = self._ops
        rows = ops.to_numpy(self._last_hidden_state(ops, self._replay(chunks)[0]))
        reduce = np.max if self._pooling.method == "max" else np.mean
        edges = pairwise(accumulate((len(chunk.kept) for chunk in chunks), initial=0))
        vectors = np.stack([reduce(rows[start:end], axis=0) for start, end in edges])
        if self._layers:
            x = ops.tensor(vectors)
            for layer in self._layers:
                x = layer(ops, x)
            vectors = ops.to_numpy(x)
        return [ChunkResult(pooled=vector) for vector in vectors]
