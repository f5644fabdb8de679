"""Asks a proposer for draft tokens, for as long as they pay."""

import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

from foveal.backends.backend import Draw
from foveal.engine.speculation.payoff import DraftPayoff
from foveal.requests.generation import GenerationRequest
from foveal.scheduler.scheduler import Batch
from foveal.scheduler.sequence import Sequence
from foveal.utils.arrays import Floats
from foveal.worker.chunk import Chunk

Counts: TypeAlias = Mapping[Sequence, int]
Drafts: TypeAlias = dict[Sequence, list[int]]
# How a sequence will draw the token that follows these drafts.
DrawAfter: TypeAlias = Callable[[Sequence, list[int]], Draw]


class Proposer:
    """A source of draft tokens. Whatever it proposes, the answers are the same."""

    reads_states = False  # Whether it needs the model's last hidden states.

    def prepare(self, most: Counts, spare: int) -> Counts:
        """Reads what it has yet to read, and says how many drafts to ask it for.

        It is called before every step. `spare` is the room that the step has for all drafts.
        """
        return most

    def propose(self, counts: Counts, draw_after: DrawAfter) -> Drafts:
        """A sequence may get fewer than its count, or none."""
        raise NotImplementedError

    def keep_states(self, sequence: Sequence, start: int, states: Floats) -> None:
        """Takes the states of the sequence's tokens from `start` on."""

    def remove(self, sequence: Sequence) -> None: ...

    def forget_prefixes(self) -> None:
        """Keeps nothing of the sequences that have ended."""

    def restart(self) -> None:
        """Forgets every sequence, after a fault."""


class Speculator:
    def __init__(self, proposer: Proposer, tokens: int) -> None:
        """`tokens` is the most drafts for one sequence in one step."""
        self.proposer, self._tokens = proposer, tokens
        self._payoff = DraftPayoff()
        self._seconds: float | None = None  # What this step's drafts took, if it has any.

    def drafts(
        self, batch: Batch, owners: Mapping[Sequence, GenerationRequest], spare: int
    ) -> Drafts:
        """A step that reads a prompt gets none, since its time would say nothing about them."""
        most = {}
        if spare > 0 and all(s.is_decoding for s, _ in batch) and self._payoff.allows(len(batch)):
            most = {s: min(self._tokens, spare, owners[s].draft_room(s)) for s, _ in batch}
        start = time.monotonic()
        counts = {s: count for s, count in self.proposer.prepare(most, spare).items() if count > 0}
        ready = time.monotonic()
        self._payoff.charge(ready - start)
        drafts = self.proposer.propose(counts, lambda s, before: owners[s].draw_after(s, before))
        self._seconds = time.monotonic() - ready if any(drafts.values()) else None
        return drafts

    def record(self, chunks: list[Chunk], accepted: int, seconds: float) -> None:
        if self._seconds is not None:
            self._payoff.record_drafted(len(chunks), accepted, self._seconds, seconds)
        elif all(len(chunk.token_ids) == 1 for chunk in chunks):
            self._payoff.record_plain(len(chunks), seconds)
        else:
            self._payoff.record_prompt(seconds)
