"""Proposes draft tokens by running a draft model, or the model's own draft head.

Each sequence has a shadow in the draft's KV cache. A shadow catches up only when drafts are wanted,
so a draft that is switched off costs next to nothing.
"""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from foveal.engine.speculation.speculator import Counts, Drafts, DrawAfter, Proposer
from foveal.parallel.executor import Executor
from foveal.scheduler.kv_cache import KVCacheManager, blocks_for
from foveal.scheduler.sequence import Sequence
from foveal.utils.arrays import Floats
from foveal.worker.chunk import Chunk, ChunkResult, RunnerConfig
from foveal.worker.worker import Worker

MOST_WAITING_STATES = 64  # A draft head reads them once there are more, to bound their memory.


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

    def states_between(self, start: int, end: int) -> Floats | None:
        """The first few may be missing, since a hit in the prefix cache leaves no states."""
        first = self.states_end - len(self.states)
        rows = self.states[max(0, start - first) : max(0, end - first)]
        return np.stack(rows) if rows else None


class ModelProposer(Proposer):
    def __init__(self, plan: DraftPlan, tokens: int, executor: Executor) -> None:
        self._plan, self._executor, self.reads_states = plan, executor, plan.is_head
        # A shadow that lacks more tokens than this catches up in steps of its own.
        self._most_pending = min(tokens + 1, plan.config.step_tokens // plan.config.sequences)
        self.restart()

    def restart(self) -> None:
        self.kv = KVCacheManager(self._plan.config.blocks, self._plan.config.windows)
        self._shadows: dict[Sequence, Shadow] = {}

    def remove(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.kv.release(shadow)

    def forget_prefixes(self) -> None:
        self.kv.pool.forget_contents()

    def prepare(self, most: Counts, spare: int) -> Counts:
        """The sequences share the step's room evenly, since their drafts are made together."""
        for sequence, shadow in self._shadows.items():
            if len(shadow.states) > MOST_WAITING_STATES:
                self._catch_up(self._shadow(sequence), shadow.states_end - 1)
        counts = {}
        for sequence, count in most.items():
            room = self._plan.config.length - len(sequence.token_ids)
            count = min(count, room, spare // len(most))
            if count > 0 and self._make_room(self._shadow(sequence), count):
                counts[sequence] = count
        return counts

    def propose(self, counts: Counts, draw_after: DrawAfter) -> Drafts:
        """A draft is drawn as the token itself will be, with the same random number."""
        plan, drafts = self._plan, {sequence: list[int]() for sequence in counts}
        shadows = {sequence: self._shadows[sequence] for sequence in counts}
        chunks = {s: self._next_chunk(own, len(own.token_ids)) for s, own in shadows.items()}
        while chunks:
            for sequence, chunk in chunks.items():
                draw = draw_after(sequence, drafts[sequence])
                fits = plan.vocab_size >= plan.target_vocab_size  # Edits may name any token.
                chunk.draws = [draw if fits else draw._replace(edits=None)]
                chunk.hidden_rows = int(plan.is_head)
            done, chunks = zip(chunks.items(), self._run([*chunks.values()]), strict=True), {}
            for (sequence, chunk), result in done:
                if 0 <= (token := result.tokens[0]) < plan.target_vocab_size:
                    drafts[sequence].append(token)
                    if len(drafts[sequence]) < counts[sequence]:
                        start = chunk.start + len(chunk.token_ids)
                        chunks[sequence] = _chunk(shadows[sequence], [token], start, result.hidden)
        for shadow in shadows.values():
            self._advance(shadow, len(shadow.token_ids))
            shadow.states.clear()
        return drafts

    def keep_states(self, sequence: Sequence, start: int, states: Floats) -> None:
        """Takes the target's last hidden states of the tokens from `start` on."""
        shadow = self._shadow(sequence)
        if start != shadow.states_end:
            shadow.states.clear()
        shadow.states.extend(states.copy())
        shadow.states_end = start + len(states)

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

    def _make_room(self, shadow: Shadow, count: int) -> bool:
        """Finds blocks for this many drafts, and leaves only a few tokens to compute."""
        length = len(shadow.token_ids)
        if shadow.num_pending > self._most_pending:
            self._catch_up(shadow, length - 1)
        is_new = shadow.num_pending > 0  # Otherwise the step with its last drafts has failed.
        return is_new and self.kv.allocate(shadow, length + count) == length + count

    def _catch_up(self, shadow: Shadow, end: int) -> None:
        if (cached := self.kv.cached_tokens(shadow)) > shadow.num_computed:
            self.kv.adopt(shadow, cached)
            shadow.num_computed = cached
        if end <= self._plan.config.length and self.kv.allocate(shadow, end) == end:
            while shadow.num_computed < end:
                stop = min(end, shadow.num_computed + self._plan.config.step_tokens)
                self._run([self._next_chunk(shadow, stop)])
                self._advance(shadow, stop)
        del shadow.states[: max(0, len(shadow.states) - (shadow.states_end - end))]

    def _next_chunk(self, shadow: Shadow, end: int) -> Chunk:
        start = shadow.num_computed
        return _chunk(shadow, shadow.token_ids[start:end], start, shadow.states_between(start, end))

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
