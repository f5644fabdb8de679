"""Keeps the state slots of recurrent layers. It counts slots, and never sees what is in them.

A step reads a sequence's state from one slot, and saves the new one in another. No state is ever
overwritten, so a step that failed can run again, and a rejected draft token is a save that nobody
takes. A state at the end of a block can stay in the prefix cache, as a snapshot.
"""

from foveal.backends.ops import BLOCK_TOKENS
from foveal.scheduler.block_pool import BlockPool
from foveal.scheduler.kv_cache import Holds
from foveal.scheduler.sequence import Sequence

# A later prompt parts from this one near its end: after it, within the template's opening of the
# answer, or at a question that follows a long text. Snapshots lie this many tokens before the end.
SNAPSHOT_DISTANCES = (1, 8, 128, 1024)
SPARE_SLOTS = 16  # For one step's snapshots and draft tokens.
LEAST_SLOTS = 4


def slots_for(sequences: int) -> int:
    return 1 + 2 * sequences + SPARE_SLOTS


def sequences_for(slots: int) -> int:
    return (slots - 1 - min(SPARE_SLOTS, slots // 3)) // 2


class StateManager:
    def __init__(self, slots: int, sequences: int, keeps_snapshots: bool) -> None:
        self.pool = BlockPool(slots)
        self.pool.allocate()  # Slot 0 is the state of zeros that every sequence starts from.
        self._spare, self._keeps_snapshots = slots - 1 - 2 * sequences, keeps_snapshots
        self._saving: list[Sequence] = []
        self.begin_step()

    def begin_step(self) -> None:
        for sequence in self._saving:
            self._drop_saves(sequence)
        self._saving, self._spare_left = [], self._spare
        self._coming: set[tuple[int, bytes]] = set()  # The snapshots that this step will save.

    def plan(self, sequence: Sequence, end: int) -> None:
        """Finds slots for the state after `end` tokens, and for the snapshots on the way."""
        self._saving.append(sequence)
        sequence.saves[end] = self.pool.allocate()
        for tokens in sorted(sequence.snapshots, reverse=True):
            is_due = sequence.num_computed < tokens <= end and not self._holds(sequence, tokens)
            if is_due and (tokens == end or self._save(sequence, tokens)):
                self._coming.add((tokens, _content(sequence, tokens)))

    def reserve(self, sequence: Sequence, drafts: int) -> int:
        """Finds a slot for the state after each draft token, and returns for how many."""
        length = len(sequence.token_ids)
        ends = range(length + 1, length + 1 + drafts)
        return sum(end in sequence.saves or self._save(sequence, end) for end in ends)

    def awaits(self, sequence: Sequence) -> bool:
        """Whether this step saves a snapshot that the sequence can take after it."""
        return sequence.reads_cache and any(
            sequence.num_computed < tokens < len(sequence.token_ids)
            and _content(sequence, tokens) == content
            for tokens, content in self._coming
        )

    def advance(self, sequence: Sequence) -> None:
        """Takes the saved states up to the tokens that are computed now."""
        for tokens in sorted(t for t in sequence.saves if t <= sequence.num_computed):
            self._hold(sequence, sequence.saves.pop(tokens))
            if not self._keeps_snapshots or tokens % BLOCK_TOKENS:
                continue
            content = _content(sequence, tokens)
            # Of the snapshots that cost nothing, such as an answer's, only the latest is kept.
            if self.pool.publish(sequence.state, content) and tokens not in sequence.snapshots:
                self.pool.discard(sequence.latest_snapshot)
                sequence.latest_snapshot = content

    def choose_snapshots(self, sequence: Sequence, shared_tokens: int) -> None:
        """Where a prompt parts from a cached one, after `shared_tokens`, others will part too."""
        length = len(sequence.token_ids)
        ends = [length - d for d in SNAPSHOT_DISTANCES if 2 * d <= length]
        ends += [shared_tokens, *(media_range.end for media_range in sequence.media)]
        wanted = {end - end % BLOCK_TOKENS for end in ends} - {0}
        sequence.snapshots = wanted if self._keeps_snapshots else set()

    def cached_tokens(self, sequence: Sequence, most: int, holds: Holds | None = None) -> int:
        ends, holds = range(most, sequence.num_computed, -BLOCK_TOKENS), holds or self.pool.holds
        return next((end for end in ends if holds(_content(sequence, end))), 0)

    def adopt(self, sequence: Sequence, tokens: int) -> None:
        self._hold(sequence, self.pool.share(_content(sequence, tokens)))

    def release(self, sequence: Sequence) -> None:
        self._drop_saves(sequence)
        self._hold(sequence, 0)

    def _save(self, sequence: Sequence, tokens: int) -> bool:
        if has_room := self._spare_left > 0:
            self._spare_left -= 1
            sequence.saves[tokens] = self.pool.allocate()
        return has_room

    def _holds(self, sequence: Sequence, tokens: int) -> bool:
        return self.pool.holds(_content(sequence, tokens))

    def _hold(self, sequence: Sequence, slot: int) -> None:
        if sequence.state:
            self.pool.release(sequence.state)
        sequence.state = slot

    def _drop_saves(self, sequence: Sequence) -> None:
        while sequence.saves:
            self.pool.release(sequence.saves.popitem()[1])


def _content(sequence: Sequence, tokens: int) -> bytes:
    return sequence.block_hash(tokens // BLOCK_TOKENS - 1)
