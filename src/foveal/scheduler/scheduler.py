"""Chooses the tokens of each step. It works on integers, and knows no tensors."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from foveal.backends.ops import BLOCK_TOKENS
from foveal.scheduler.block_pool import BlockPool
from foveal.scheduler.encoder_cache import EncoderCache
from foveal.scheduler.sequence import Sequence

BY_ORDER = attrgetter("order")

Batch = list[tuple[Sequence, int]]  # Each sequence with its number of tokens in the step.


@dataclass(frozen=True)
class Capacity:
    step_tokens: int
    sequences: int
    blocks: int  # Enough for the longest sequence, so the first in line can always go on.
    embeddings: int
    caches_prefixes: bool = True
    draft_rows: int = 0  # Guessed tokens may fill a step up to this size.


class Scheduler:
    """Prefill and decode are the same thing here: a sequence has tokens that are not computed.

    A running sequence holds blocks for all its tokens, so only a new output token can preempt.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = BlockPool(capacity.blocks)
        self.images = EncoderCache(capacity.embeddings)
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self._images_full = False

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=BY_ORDER)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self, prefill_tokens: int | None = None) -> Batch:
        """The caller must compute the batch before the next call, or else call `restart`."""
        preempted = self._grow_running()
        self._images_full = False
        batch: Batch = []
        # Every running sequence is owed one token, so a long prefill cannot starve a decode.
        spare = self.capacity.step_tokens - len(self.running)
        spare = spare if prefill_tokens is None else min(spare, prefill_tokens)
        for sequence in self.running:
            self._adopt_cached_blocks(sequence)
            spare += 1 - self._take(sequence, 1 + spare, batch)
        while spare > 0 and not preempted and (admitted := self._admit()):
            spare -= max(1, self._take(admitted, spare, batch))
        return batch

    def reserve(self, sequence: Sequence, drafts: int) -> int:
        """Finds blocks for tokens that may follow its last, and returns for how many it could."""
        blocks = len(sequence.block_ids) + self.pool.free
        drafts = min(drafts, blocks * BLOCK_TOKENS - len(sequence.token_ids))
        while len(sequence.block_ids) * BLOCK_TOKENS < len(sequence.token_ids) + drafts:
            sequence.block_ids.append(self.pool.allocate())
        return drafts

    def confirm(self, sequence: Sequence, drafts: int) -> None:
        """This many were right, and are among its tokens now."""
        self._publish(sequence, sequence.num_computed, sequence.num_computed + drafts)
        sequence.num_computed += drafts

    def complete(self, batch: Batch) -> None:
        for sequence, count in batch:
            sequence.num_computed += count
            self._unpin(sequence, up_to=sequence.num_computed)

    def restart(self, sequences: Iterable[Sequence]) -> None:
        """Starts these from nothing. A step that failed half-way leaves no state to trust."""
        self.running, self.waiting = [], sorted(sequences, key=BY_ORDER)
        for sequence in self.waiting:
            sequence.num_computed = sequence.num_cached = 0
            sequence.block_ids, sequence.pinned = [], set()
        self.pool = BlockPool(self.capacity.blocks)
        self.images = EncoderCache(self.capacity.embeddings)

    def _grow_running(self) -> bool:
        """Gives every running sequence room for its newest token. True if any had to yield."""
        before = self.preemptions
        for sequence in self.running:
            while sequence.missing_blocks > self.pool.free:
                victim = self.running.pop()
                self._release(victim)
                self.add(victim)
                self.preemptions += 1
                if victim is sequence:
                    return True
            self._allocate(sequence)
        return self.preemptions > before

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.capacity.sequences:
            return None
        sequence = self.waiting[0]
        self._adopt_cached_blocks(sequence)
        # A spare block for each running sequence keeps a newcomer from being preempted at once.
        if sequence.missing_blocks + len(self.running) > self.pool.free:
            self._release(sequence)
            return None
        self._allocate(sequence)
        bisect.insort(self.running, self.waiting.pop(0), key=BY_ORDER)
        return sequence

    def _take(self, sequence: Sequence, budget: int, batch: Batch) -> int:
        """Adds as many of the sequence's tokens to the batch as can be computed now."""
        start = sequence.num_computed
        end = self._first_blocked(sequence, start + min(budget, sequence.num_pending))
        if end <= start:
            return 0
        batch.append((sequence, end - start))
        # A step stores all its keys and values before it reads any, so other sequences of this same
        # step can share these blocks.
        self._publish(sequence, start, end)
        return end - start

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        if self.capacity.caches_prefixes:
            for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
                self.pool.publish(sequence.block_ids[index], sequence.block_hash(index))

    def _first_blocked(self, sequence: Sequence, end: int) -> int:
        """Asks for the images before `end`, and returns where the first missing one starts."""
        for media_range in sequence.media:
            if media_range.start >= end or media_range.end <= sequence.num_computed:
                continue
            if media_range not in sequence.pinned:
                # Once one image finds no room, later ones wait too, or it might never get any.
                self._images_full = self._images_full or not self.images.pin(media_range)
                if self._images_full:
                    return media_range.start
                sequence.pinned.add(media_range)
            if media_range.key in self.images.pending:
                return media_range.start
        return end

    def _adopt_cached_blocks(self, sequence: Sequence) -> None:
        """Skips ahead through the prefix cache, but never past the last token and its logits."""
        if not sequence.reads_cache:
            return
        last = (len(sequence.token_ids) - 1) // BLOCK_TOKENS
        for index in range(sequence.num_computed // BLOCK_TOKENS, last):
            block = self.pool.share(sequence.block_hash(index))
            if block is None:
                break
            for own in sequence.block_ids[index : index + 1]:
                self.pool.release(own)
            sequence.block_ids[index : index + 1] = [block]
            sequence.num_cached += (index + 1) * BLOCK_TOKENS - sequence.num_computed
            sequence.num_computed = (index + 1) * BLOCK_TOKENS
        self._unpin(sequence, up_to=sequence.num_computed)

    def _allocate(self, sequence: Sequence) -> None:
        sequence.block_ids += [self.pool.allocate() for _ in range(sequence.missing_blocks)]

    def _unpin(self, sequence: Sequence, up_to: int) -> None:
        for media_range in sequence.media if sequence.pinned else ():
            if media_range in sequence.pinned and media_range.end <= up_to:
                sequence.pinned.remove(media_range)
                self.images.unpin(media_range)

    def _release(self, sequence: Sequence) -> None:
        # Back to front, so that a cached prefix is evicted from its end.
        while sequence.block_ids:
            self.pool.release(sequence.block_ids.pop())
        self._unpin(sequence, up_to=len(sequence.token_ids))
        sequence.num_computed = sequence.num_cached = 0
