"""Proposes draft tokens by running a draft model, or the model's own draft head.

Each sequence has a shadow in the draft's KV cache. A shadow catches up only when drafts are wanted,
so a draft that is switched off costs next to nothing.
"""

from array import array
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from foveal.engine.speculation.proposer import Draft, ModelProposer
from foveal.parallel.executor import Executor
from foveal.scheduler.kv_cache import KVCacheManager, blocks_for
from foveal.scheduler.sequence import Sequence
from foveal.utils.arrays import Floats
from foveal.worker.chunk import Chunk, ChunkResult, RunnerConfig
from foveal.worker.worker import Worker

# A head gets the states of this many of the latest tokens. Those of a whole prompt would delay the
# first token, and take much memory.
KEPT_STATES = 256
MOST_PENDING = 8  # A shadow that lacks more tokens catches up in steps of its own.


class DraftPlan(NamedTuple):
    is_head: bool
    config: RunnerConfig
    vocab_size: int
    target_vocab_size: int  # Models with one tokenizer may pad their vocabularies differently.
    caches_prefixes: bool


@dataclass(eq=False)
class Shadow(Sequence):
    """A draft head's shadow lacks the first token, so its row i goes with the target's state i."""

    states: list[Floats] = field(default_factory=list)  # The target's, up to `states_end`.
    states_end: int = 0
    drafted_state: Floats | None = None  # The head's own, from its latest draft.

    def states_between(self, start: int, end: int) -> Floats | None:
        """The first few may be missing, since a hit in the prefix cache leaves no states."""
        first = self.states_end - len(self.states)
        rows = self.states[max(0, start - first) : max(0, end - first)]
        return np.stack(rows) if rows else None


class DraftModelProposer(ModelProposer):
    def __init__(self, plan: DraftPlan, executor: Executor) -> None:
        self._plan, self._executor, self.reads_states = plan, executor, plan.is_head
        self.restart()

    def extend(self, drafts: Items[Draft]) -> None:
        """A token is drawn as the real one will be, with the same random number."""
        chunks = {draft: chunk for draft in drafts if (chunk := self._draft_chunk(draft))}
        results = self._run([*chunks.values()]) if chunks else []
        for draft, result in zip(chunks, results, strict=True):
            shadow = self._shadows[draft.sequence]
            self._advance(shadow, len(shadow.token_ids))
            shadow.drafted_state = result.hidden
            if 0 <= (token := result.tokens[0]) < self._plan.target_vocab_size:
                draft.extend([(token, self.kind)])

    def backlog(self, sequence: Sequence) -> int:
        shadow = self._shadow(sequence)
        is_new = not shadow.num_computed
        return max(0, shadow.num_pending - 1 - (is_new and self.kv.cached_tokens(shadow)))

    def prepare(self, drafts: Items[Draft]) -> None:
        for draft in drafts:
            if (shadow := self._shadow(draft.sequence)).num_pending > MOST_PENDING:
                self._catch_up(shadow, len(shadow.token_ids) - 1)

    def wanted_states(self, sequence: Sequence, chunk: Chunk) -> int:
        rows = len(chunk.token_ids)
        too_early = len(sequence.token_ids) - KEPT_STATES - chunk.start
        return max(0, rows - max(0, too_early)) if self.reads_states else 0

    def keep_states(self, sequence: Sequence, start: int, states: Floats) -> None:
        shadow = self._shadow(sequence)
        if start != shadow.states_end:
            shadow.states.clear()
        shadow.states.extend(states.copy())
        shadow.states_end = start + len(states)
        del shadow.states[:-KEPT_STATES]

    def remove(self, sequence: Sequence, prompt_tokens: int) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.kv.release(shadow)

    def forget_prefixes(self) -> None:
        self.kv.pool.forget_contents()

    def restart(self) -> None:
        self.kv = KVCacheManager(self._plan.config.blocks, self._plan.config.windows)
        self._shadows: dict[Sequence, Shadow] = {}

    def _shadow(self, sequence: Sequence) -> Shadow:
        """Returns the sequence's shadow, with all of its tokens so far."""
        if not (shadow := self._shadows.get(sequence)):
            shadow = Shadow([], sequence.media, sequence.salt, adapter=sequence.adapter)
            shadow.tables = [array("i") for _ in self.kv.windows]
            self._shadows[sequence] = shadow
        last = self._plan.vocab_size - 1
        new = sequence.token_ids[len(shadow.token_ids) + self._plan.is_head :]
        shadow.token_ids += (min(token, last) for token in new)
        return shadow

    def _draft_chunk(self, draft: Draft) -> Chunk | None:
        """What it has yet to read of the sequence and of the draft, if there is room for that."""
        plan, shadow = self._plan, self._shadows[draft.sequence]
        length = len(shadow.token_ids)
        end = length + len(draft.tokens)
        # None is pending if the step with its last drafts has failed.
        is_behind = not (draft.modelled or 0 < shadow.num_pending <= MOST_PENDING)
        if is_behind or end > plan.config.length or self.kv.allocate(shadow, end) < end:
            return None
        drafted = [min(token, plan.vocab_size - 1) for token in draft.tokens]
        if read := draft.modelled:
            chunk = _chunk(shadow, drafted[read - 1 :], length + read - 1, shadow.drafted_state)
        else:
            start = shadow.num_computed
            states = shadow.states_between(start, length)
            chunk = _chunk(shadow, shadow.token_ids[start:] + drafted, start, states)
        real = draft.request.chunk(draft.sequence, 1, draft.tokens)
        chunk.draws, chunk.hidden_rows = [real.draws[-1]._replace(edits=None)], int(plan.is_head)
        if (
            plan.vocab_size >= plan.target_vocab_size
        ):  # An edit may name any of the target's tokens.
            chunk.draws = real.draws[-1:]
        if plan.vocab_size == plan.target_vocab_size:
            chunk.masks = real.masks[-1:]
        return chunk

    def _catch_up(self, shadow: Shadow, end: int) -> None:
        if (cached := self.kv.cached_tokens(shadow)) > shadow.num_computed:
            self.kv.adopt(shadow, cached)
            shadow.num_computed = cached
        if end <= self._plan.config.length and self.kv.allocate(shadow, end) == end:
            while (start := shadow.num_computed) < end:
                stop = min(end, start + self._plan.config.step_tokens)
                states = shadow.states_between(start, stop)
                self._run([_chunk(shadow, shadow.token_ids[start:stop], start, states)])
                self._advance(shadow, stop)

    def _run(self, chunks: list[Chunk]) -> list[ChunkResult]:
        return self._executor.call_all(Worker.run_draft, chunks)[0]

    def _advance(self, shadow: Shadow, end: int) -> None:
        if self._plan.caches_prefixes:
            self.kv.publish(shadow, shadow.num_computed, end)
            self.kv.unwritten.clear()
        shadow.num_computed = end


def _chunk(shadow: Shadow, token_ids: list[int], start: int, states: Floats | None) -> Chunk:
    blocks = blocks_for(start + len(token_ids))
    tables = [table[:blocks] for table in shadow.tables]
    return Chunk(token_ids, start, tables, target_hidden=states)
