"""One step of the decoder: many sequences' chunks in, their tokens and logprobs out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from foveal.backends.ops import BLOCK_TOKENS, Draw, Input, KVShape, Ops, Paging, Tensor
from foveal.models.base import Decoder
from foveal.parallel.shares import share
from foveal.utils.arrays import Array, Indices
from foveal.worker.embeddings import Embedded, Embeddings

# Prompt logprobs go through the head in slices of about this many logits.
SLICE_LOGITS = 1 << 23
# With more rows the head is bound by its products, and not by the bytes that a screen saves.
SCREENED_ROWS = 4


@dataclass(slots=True)
class Chunk:
    """The next tokens of one sequence."""

    token_ids: list[int]
    start: int
    block_ids: list[int]
    positions: Indices | None = None  # [token, axis], if they are not the tokens' indices.
    embeddings: list[Embedded] = field(default_factory=list)
    # How to draw the token after each of its last few, and how many logprobs to report. There is
    # one draw if the chunk ends its sequence, and one more for each guessed token that follows.
    draws: list[Draw] = field(default_factory=list)
    top_logprobs: int | None = None
    scored_ids: list[int] = field(default_factory=list)  # These get logprobs, however unlikely.
    allowed: bytes | None = None  # A grammar's bit for each token. Logprobs are taken after it.
    # For prompt logprobs: the token that follows each of the chunk's first tokens.
    following_ids: list[int] = field(default_factory=list)
    top_prompt_logprobs: int = 0

    @property
    def kept(self) -> int:
        """How many of its last rows to finish. At least one, so that no op is empty."""
        return len(self.token_ids) if self.following_ids else max(1, len(self.draws))

    @property
    def wants_only_the_largest(self) -> bool:
        is_greedy = not any(draw.temperature or draw.edits for draw in self.draws)
        return is_greedy and self.top_logprobs is None and self.allowed is None


class TokenScore(NamedTuple):
    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]
    others: Sequence["TokenScore"] = ()  # Of the chunk's `scored_ids`.


@dataclass(slots=True)
class ChunkResult:
    tokens: list[int] = field(default_factory=list)  # One a draw: -1 if none could be drawn.
    scores: dict[int, TokenScore] = field(default_factory=dict)  # By the number of the draw.
    prompt_scores: list[TokenScore] = field(default_factory=list)


class RunnerConfig(NamedTuple):
    step_tokens: int
    sequences: int
    length: int
    blocks: int
    draws: int
    screens_head: bool = False


class Runner:
    def __init__(
        self,
        ops: Ops,
        decoder: Decoder,
        kv_shape: KVShape,
        limits: RunnerConfig,
        embeddings: Embeddings,
    ) -> None:
        self._ops = ops
        self._decoder = decoder
        self._limits = limits
        self._embeddings = embeddings
        self._screening = ops.screening() if limits.screens_head else None
        self._logits_bytes = 4 * limits.draws * decoder.vocab_size
        self._cache = ops.new_kv_cache(kv_shape, limits.blocks)
        tokens, sequences = limits.step_tokens, limits.sequences
        blocks = -(-limits.length // BLOCK_TOKENS)
        self._step = ops.record(
            self._forward,
            Input((tokens,)),
            Input((tokens, decoder.position_axes)),
            Input((sequences, 4)),
            Input((sequences * blocks,), per_row=blocks),
            Input((tokens,), per_row=0),  # Padding would overwrite the first token's embedding.
            Input((tokens, decoder.width), np.float32, per_row=0),
            Input((tokens, 1)),
            Input((limits.draws, 1)),
        )

    @property
    def memory_bytes(self) -> int:
        """What a step of the largest size takes, the KV cache aside."""
        return self._step.memory_bytes + 2 * self._logits_bytes  # They may be capped or gathered.

    def commit_block(self, block: int) -> int:
        return self._ops.commit_kv_block(self._cache, block)

    def rehearse(self) -> None:
        """Runs the costliest step, so that its memory can be measured. It spoils block 0."""
        tokens, sequences, length = self._limits[:3]
        counts = [min(len(share(tokens, i, sequences)), length) for i in range(sequences)]
        draws = [Draw(temperature=1, top_p=0.5)]
        chunks = [
            Chunk([0] * n, 0, [0] * -(-n // BLOCK_TOKENS), draws=draws, top_logprobs=1)
            for n in counts
        ]
        chunks[0].following_ids = chunks[0].token_ids
        self.run(chunks)

    def run(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        hidden, last = self._step(*self._inputs(chunks))
        results = [ChunkResult() for _ in chunks]
        if drawing := [(c, r) for c, r in zip(chunks, results, strict=True) for _ in c.draws]:
            self._sample(last, drawing)
        first_row = 0
        for chunk, result in zip(chunks, results, strict=True):
            if chunk.following_ids:
                result.prompt_scores = self._score_prompt(hidden, first_row, chunk)
            first_row += chunk.kept
        return results

    def _forward(
        self,
        ops: Ops,
        ids: Tensor,
        positions: Tensor,
        sequences: Tensor,
        block_ids: Tensor,
        image_rows: Tensor,
        image_embeddings: Tensor,
        kept_rows: Tensor,
        last_rows: Tensor,  # Among those that are kept.
    ) -> tuple[Tensor, Tensor]:
        hidden = self._decoder.embed(ops, ids)
        ops.scatter_rows(hidden, image_rows, image_embeddings)
        paging = Paging(self._cache, sequences, block_ids)
        hidden = self._decoder(ops, hidden, positions, paging, kept_rows)
        return hidden, ops.gather_rows(hidden, last_rows)

    def _inputs(self, chunks: Sequence[Chunk]) -> tuple[Array, ...]:
        """The arguments of `_forward`."""
        ids: list[int] = []
        indices: list[int] = []
        block_ids: list[int] = []
        image_rows: list[int] = []
        kept_rows: list[int] = []
        last_rows: list[int] = []
        sequences = []
        for chunk in chunks:
            first_row, end = len(ids), chunk.start + len(chunk.token_ids)
            sequences.append((first_row, len(chunk.token_ids), end, len(block_ids)))
            ids += chunk.token_ids
            indices += range(chunk.start, end)
            block_ids += chunk.block_ids
            for embedded in chunk.embeddings:
                image_rows += (embedded.rows + first_row).tolist()
            kept_rows += range(len(ids) - chunk.kept, len(ids))
            last_rows += range(len(kept_rows) - len(chunk.draws), len(kept_rows))
        positions = np.array(indices, np.int32)[:, None].repeat(self._decoder.position_axes, 1)
        for chunk, (first_row, count, _, _) in zip(chunks, sequences, strict=True):
            if chunk.positions is not None:
                positions[first_row : first_row + count] = chunk.positions
        return (
            np.array(ids, np.int32),
            positions,
            *(np.array(x, np.int32) for x in (sequences, block_ids, image_rows)),
            self._embeddings.pick(each for chunk in chunks for each in chunk.embeddings),
            *(np.array(x, np.int32).reshape(-1, 1) for x in (kept_rows, last_rows)),
        )

    def _sample(self, hidden: Tensor, drawing: list[tuple[Chunk, ChunkResult]]) -> None:
        """Both have a row for each draw."""
        if winners := self._screen(hidden, [chunk for chunk, _ in drawing]):
            for (_, result), token in zip(drawing, winners, strict=True):
                result.tokens.append(token)
            return
        logits, draws = self._decoder.logits(self._ops, hidden), list[Draw]()
        for row, (chunk, _) in enumerate(drawing):
            if chunk.allowed is not None:
                self._ops.keep_only(logits, row, chunk.allowed)
            if row == len(draws):
                draws += chunk.draws
        tokens = self._ops.sample(logits, draws)
        wanted: dict[int, dict[int, int]] = {}  # By how many logprobs: from row to draw.
        for row, (chunk, result) in enumerate(drawing):
            if chunk.top_logprobs is not None and tokens[row] >= 0:
                wanted.setdefault(chunk.top_logprobs, {})[row] = len(result.tokens)
            result.tokens.append(tokens[row])
        for top, rows in wanted.items():
            scores = self._score(logits, list(rows), [tokens[row] for row in rows], top)
            for (row, draw), score in zip(rows.items(), scores, strict=True):
                chunk, result = drawing[row]
                if ids := chunk.scored_ids:
                    score = score._replace(others=self._score(logits, [row] * len(ids), ids, 0))
                result.scores[draw] = score

    def _screen(self, hidden: Tensor, chunks: list[Chunk]) -> list[int] | None:
        """The greedy tokens, if half the head's bytes leave no doubt about them."""
        ops, is_few = self._screening, len(chunks) <= SCREENED_ROWS
        if ops and is_few and all(chunk.wants_only_the_largest for chunk in chunks):
            return ops.clear_winners(self._decoder.logits(ops, hidden))
        return None

    def _score_prompt(self, hidden: Tensor, first_row: int, chunk: Chunk) -> list[TokenScore]:
        ops, size = self._ops, max(1, SLICE_LOGITS // self._decoder.vocab_size)
        scores = []
        for start in range(0, len(chunk.following_ids), size):
            tokens = chunk.following_ids[start : start + size]
            rows = np.arange(len(tokens), dtype=np.int32)[:, None] + (first_row + start)
            logits = self._decoder.logits(ops, ops.gather_rows(hidden, ops.tensor(rows)))
            scores += self._score(logits, range(len(tokens)), tokens, chunk.top_prompt_logprobs)
        return scores

    def _score(
        self, logits: Tensor, rows: Sequence[int], tokens: list[int], top: int
    ) -> list[TokenScore]:
        scores = self._ops.score(logits, np.array(rows, np.int32), np.array(tokens, np.int32), top)
        columns = zip(tokens, *(column.tolist() for column in scores), strict=True)
        return [
            TokenScore(token, logprob, rank, list(zip(ids, logprobs, strict=True)))
            for token, logprob, rank, ids, logprobs in columns
        ]
