"""A request for an embedding or a score. It ends with its prompt."""

from dataclasses import dataclass, field, replace

import numpy as np

from foveal.errors import EngineError, InputError
from foveal.lora_request import LoRARequest
from foveal.models.pooling import Pooling
from foveal.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    FinishReason,
    RequestOutput,
)
from foveal.pooling_params import PoolingParams
from foveal.prompts.processor import Prompt
from foveal.requests.request import Arrival, Request
from foveal.scheduler.sequence import Sequence
from foveal.utils import checks
from foveal.utils.arrays import Floats
from foveal.weights.adapter import Adapter
from foveal.worker.chunk import Chunk, ChunkResult

LEAST_NORM = 1e-12


@dataclass
class PooledOutput(RequestOutput):
    """Its one choice has no text, and tells only why it ended."""

    vector: Floats = field(default_factory=lambda: np.empty(0, np.float32))


def vector_of(output: RequestOutput) -> Floats:
    if not (isinstance(output, PooledOutput) and output.vector.size):
        is_aborted = output.outputs[0].finish_reason == "abort"
        raise EngineError(
            "the request was aborted" if is_aborted else "the model gave no finite vector"
        )
    return output.vector


def as_embedding(output: RequestOutput) -> EmbeddingRequestOutput:
    embedding = EmbeddingOutput(vector_of(output).tolist())
    return EmbeddingRequestOutput(
        output.request_id, embedding, output.prompt_token_ids, output.num_cached_tokens
    )


def cosine(first: Floats, second: Floats) -> float:
    return float((_normalized(first) * _normalized(second)).sum())


@dataclass(frozen=True)
class PoolingRules:
    pooling: Pooling
    width: int
    is_encoder: bool

    def checked(self, params: PoolingParams) -> PoolingParams:
        """Returns a checked copy, with the model's own settings in the place of None."""
        if not isinstance(params, PoolingParams):
            raise InputError(f"expected PoolingParams, not {type(params).__name__}")
        params, own = replace(params), self.pooling
        params.dimensions = params.dimensions or own.dimensions
        with checks.about("dimensions"):
            if params.dimensions and own.is_cross_encoder:
                raise InputError("dimensions is for embeddings, and this model gives scores")
            width = own.dense[-1].outputs if own.dense else self.width
            checks.integer("dimensions", params.dimensions or 1, high=width)
        if params.use_activation is None:
            params.use_activation = own.use_activation
        return params


class PoolingRequest(Request):
    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: PoolingParams,
        rules: PoolingRules,
        arrival: Arrival,
        lora: LoRARequest | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        super().__init__(request_id, prompt, arrival, 1, lora, adapter)
        self.sequences[0].is_whole = rules.is_encoder
        self._params, self._pooling = params, rules.pooling
        self._reason: FinishReason | None = None
        self._vector: Floats = np.empty(0, np.float32)

    def has_ended(self, sequence: Sequence) -> bool:
        return self._reason is not None

    def chunk(self, sequence: Sequence, count: int, drafts: list[int]) -> Chunk:
        chunk, method = super().chunk(sequence, count, drafts), self._pooling.method
        chunk.token_types = self.prompt.token_types
        if count == sequence.num_pending:
            chunk.pooled = range(
                count - 1 if method == "last" else 0, 1 if method == "cls" else count
            )
        return chunk

    def accept(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> int:
        if chunk.pooled and result.pooled is not None:
            self._num_cached_tokens = sequence.num_cached
            self._count_prompt(sequence)
            if is_finite := np.isfinite(result.pooled).all():
                self._vector = self._activated(result.pooled[: self._params.dimensions])
            self.abort(sequence, "stop" if is_finite else "error")
        return 0

    def abort(self, sequence: Sequence, reason: FinishReason) -> None:
        self._reason = reason
        self.observer.finish(reason, self._metrics, len(self.prompt.token_ids), 0)

    def take_output(self) -> RequestOutput | None:
        if self._reason is None:
            return None
        end = CompletionOutput(0, "", [], None, None, self._reason)
        output = self._output(PooledOutput, [end], None, is_finished=True)
        output.vector = self._vector
        return output

    def _activated(self, vector: Floats) -> Floats:
        if not self._params.use_activation:
            return vector
        is_score = self._pooling.is_cross_encoder
        exact = np.exp(-np.logaddexp(0, -vector, dtype=float)) if is_score else _normalized(vector)
        return exact.astype(np.float32)


def _normalized(vector: Floats) -> Floats:
    exact: Floats = vector / max(np.sqrt(np.square(vector, dtype=float).sum()), LEAST_NORM)
    return exact
