"""Chooses the tokens of each step. It works on integers, and knows no tensors."""

import bisect
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from foveal.backends.ops import BLOCK_TOKENS
from foveal.scheduler.encoder_cache import EncoderCache
from foveal.scheduler.kv_cache import KVCacheManager, peak_blocks
from foveal.scheduler.sequence import Sequence
from foveal.scheduler.states import StateManager
from foveal.scheduler.waiting import WaitingQueue

BY_PRIORITY, CLIENT = attrgetter("priority"), attrgetter("client")

Batch = list[tuple[Sequence, int]]  # Each sequence with its number of tokens in the step.
# Brings more of a sequence's prefix into the prefix cache, and returns whether that was all.
Restore = Callable[["Scheduler", Sequence], bool]


@dataclass(frozen=True)
class Capacity:
    step_tokens: int
    sequences: int
    blocks: int  # Enough for the longest sequence, so the first in line can always go on.
    embeddings: int
    caches_prefixes: bool = True
    windows: tuple[int, ...] = (0,)  # For each group of layers. 0 is full attention.
    states: int = 1  # The slots for recurrent layers. A model without them has only slot 0.
    # If an image's tokens see each other, this is the longest run of them. A run goes into one step
    # whole, and one run a step may exceed `step_tokens`.
    two_way_tokens: int = 0
    cross_blocks: int = 0  # Those that hold the keys of one sequence's encoder.

    def peak_blocks(self, length: int) -> int:
        own = peak_blocks(length, self.windows, self.step_tokens + self.two_way_tokens)
        return own + self.cross_blocks


class _Refusal(NamedTuple):
    """Why the first waiting sequence was not admitted. Trying again costs its whole length."""

    sequence: Sequence
    blocks: int  # The sequence needs this many free blocks,
    uncached: int | None  # or fewer once the prefix cache has its block of this index.


class Scheduler:
    """Prefill and decode are the same thing here: a sequence has tokens that are not computed.

    A running sequence holds blocks for all its tokens, except in layers with a window.
    """

    def __init__(self, capacity: Capacity, restore: Restore | None = None) -> None:
        self.capacity, self._restore = capacity, restore
        self.preemptions = 0
        self.restart([])

    def add(self, sequence: Sequence) -> None:
        sequence.tables = [array("i") for _ in self.capacity.windows]
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self, prefill_tokens: int | None = None) -> Batch:
        """The caller must then `complete` the batch, or else `roll_back`."""
        self.kv.unwritten.clear()
        if self.states:
            self.states.begin_step()
        preempted, self._may_overrun = self._grow_running() or self._make_way(), True
        self._full_shares: set[bool] = set()  # The encoder cache's shares, by `is_small`.
        batch: Batch = []
        # Every running sequence is owed one token, so a long prefill cannot starve a decode.
        spare = self.capacity.step_tokens - len(self.running)
        spare = spare if prefill_tokens is None else min(spare, prefill_tokens)
        for sequence in self.running:
            if sequence.is_decoding:  # It has its block by now, and waits for nothing.
                self._add_chunk(sequence, sequence.num_computed + 1, batch)
            else:
                self._adopt_cached_blocks(sequence)
                spare = max(0, spare + 1 - self._take(sequence, 1 + spare, batch))
        while spare > 0 and not preempted and (admitted := self._admit()):
            spare -= max(1, self._take(admitted, spare, batch))
        return batch

    def reserve(self, sequence: Sequence, drafts: int) -> int:
        """Finds blocks for draft tokens after the sequence's last, and returns for how many."""
        length = len(sequence.token_ids)
        drafts = self.kv.allocate(sequence, length + drafts) - length
        return self.states.reserve(sequence, drafts) if self.states else drafts

    def confirm(self, sequence: Sequence, drafts: int) -> None:
        """Counts the draft tokens that were accepted, and are among the sequence's tokens now."""
        self._publish(sequence, sequence.num_computed + drafts)
        self.complete([(sequence, drafts)])

    def complete_late(self, batch: Batch) -> None:
        """Completes a batch that was scheduled with placeholders, now that its tokens are known."""
        for sequence, count in batch:
            if (end := sequence.num_computed + count) % BLOCK_TOKENS == 0:
                self._publish(sequence, end)
        self.complete(batch)

    def complete(self, batch: Batch) -> None:
        has_windows = any(self.capacity.windows)
        for sequence, count in batch:
            sequence.num_computed += count
            if has_windows:
                self.kv.slide(sequence)
            if self.states:
                self.states.advance(sequence)
            if sequence.pinned:
                self._unpin(sequence, up_to=sequence.num_computed)

    def roll_back(self) -> None:
        """Takes back a batch that was not computed. Only what it would have written is lost."""
        unwritten = self.kv.unwritten
        for block in unwritten:
            self.pool.unpublish(block)
        for sequence in [*self.running]:
            computed = sequence.num_computed // BLOCK_TOKENS
            read = [table[:computed] for table in sequence.tables]
            read += [sequence.cross_table] * sequence.shares_cross
            if not all(map(unwritten.isdisjoint, read)):
                self.remove(sequence)
                self.add(sequence)

    def limit_blocks(self, blocks: int) -> None:
        """Gives up the blocks beyond these that were never used, or takes them back."""
        self.pool.blocks = max(self.pool.untouched, min(blocks, self.capacity.blocks))

    def forget_prefixes(self) -> None:
        self.pool.forget_contents()
        if self.states:
            self.states.pool.forget_contents()

    def restart(self, sequences: Iterable[Sequence]) -> None:
        """Starts these from nothing, after a fault that leaves no state to trust."""
        c = self.capacity
        self.kv = KVCacheManager(c.blocks, c.windows, c.cross_blocks)
        self.states = (
            StateManager(c.states, c.sequences, c.caches_prefixes) if c.states > 1 else None
        )
        self.pool, self.images = self.kv.pool, EncoderCache(c.embeddings)
        self.running: list[Sequence] = []  # By priority, and then in order of admission.
        self.waiting = WaitingQueue()
        self._refusal: _Refusal | None = None
        for sequence in sequences:
            sequence.num_computed, sequence.num_cached, sequence.pinned = 0, 0, set()
            sequence.state, sequence.saves = 0, {}
            sequence.cross_table, sequence.shares_cross = array("i"), False
            self.add(sequence)

    def _grow_running(self) -> bool:
        """Gives every running sequence room to go on. Returns whether any yielded."""
        before = self.preemptions
        for sequence in self.running:
            if sequence.num_computed % BLOCK_TOKENS and sequence.is_decoding:
                continue
            end = sequence.num_computed + 1
            end = self._split_run(sequence, end).stop or end
            while self.kv.allocate(sequence, end) < end:
                self._preempt(victim := self.running[-1])
                if victim is sequence:
                    return True
        return self.preemptions > before

    def _make_way(self) -> bool:
        """If the next in line has no room, clients that run two more sequences than its own give
        some up. Otherwise it would wait for a long answer to end. Returns whether any yielded."""
        before = self.preemptions
        if self.waiting:
            counts = self._running_by_client()
            sequence = self.waiting.first(counts)
            while self._is_shut_out(sequence):
                peers = (each for each in self.running[::-1] if each.priority >= sequence.priority)
                victim = max(peers, key=lambda each: counts[each.client], default=sequence)
                if counts[victim.client] < counts[sequence.client] + 2:
                    break
                self._preempt(victim)
                counts[victim.client] -= 1
        return self.preemptions > before

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.preemptions += 1

    def _running_by_client(self) -> Counter[int]:
        return Counter(map(CLIENT, self.running))

    @property
    def _room(self) -> int:
        """Spare blocks for each running sequence keep a newcomer from being preempted at once."""
        return self.pool.free - len(self.capacity.windows) * len(self.running)

    def _is_shut_out(self, sequence: Sequence) -> bool:
        """Whether every place is taken, or the blocks that it was refused for are still missing."""
        if len(self.running) >= self.capacity.sequences:
            return True
        refused, blocks, uncached = self._refusal or (None, 0, None)
        if refused is not sequence or self._room >= blocks:
            return False
        return uncached is None or not self.kv.holds(sequence, uncached)

    def _admit(self) -> Sequence | None:
        if not self.waiting:
            return None
        if self._is_shut_out(sequence := self.waiting.first(self._running_by_client())):
            return None
        free, room = self.pool.free, self._room
        self._adopt_cached_blocks(sequence)
        length, index = len(sequence.token_ids), sequence.num_computed // BLOCK_TOKENS
        further = self.capacity.peak_blocks(length) - self.kv.held(sequence)
        if (blocks := free - self.pool.free + further) > room:
            may_grow = (index + 1) * BLOCK_TOKENS < length and not self.kv.holds(sequence, index)
            self._release(sequence)
            self._refusal = _Refusal(sequence, blocks, index if may_grow else None)
            return None
        # Only now is it sure that the prefix has room, and will not be evicted before it is used.
        if self._restore and sequence.reads_cache:
            if not self._restore(self, sequence):
                self._release(sequence)
                return None
            self._adopt_cached_blocks(sequence)
        self.kv.allocate_cross(sequence)
        self.kv.allocate(sequence, sequence.num_computed + 1)
        if self.states:
            self.states.choose_snapshots(sequence, self.kv.cached_tokens(sequence))
        self.waiting.take(sequence)
        bisect.insort(self.running, sequence, key=BY_PRIORITY)
        self._refusal = None
        return sequence

    def _take(self, sequence: Sequence, budget: int, batch: Batch) -> int:
        """Adds as many of the sequence's tokens to the batch as can be computed now."""
        start = sequence.num_computed
        end = self._first_blocked(sequence, start + min(budget, sequence.num_pending))
        if end <= start or (
            self.states and sequence.num_pending > 1 and self.states.awaits(sequence)
        ):
            return 0
        if self._may_overrun and (run := self._split_run(sequence, end)):
            end, self._may_overrun = run.stop, False
        end = self.kv.allocate(sequence, end)
        if (end := run.start if (run := self._split_run(sequence, end)) else end) <= start:
            return 0
        self._add_chunk(sequence, end, batch)
        return end - start

    def _add_chunk(self, sequence: Sequence, end: int, batch: Batch) -> None:
        if self.states:
            self.states.plan(sequence, end)
        batch.append((sequence, end - sequence.num_computed))
        if sequence.cross_table and self.capacity.caches_prefixes and not sequence.num_computed:
            self.kv.publish_cross(sequence)
        # A step stores all its keys and values before it reads any, so other sequences of this same
        # step can share these blocks. A negative id is a placeholder, whose block has no hash yet.
        self._publish(sequence, end - (sequence.token_ids[end - 1] < 0))

    def _split_run(self, sequence: Sequence, end: int) -> range:
        """The run of two-way tokens that a chunk with this end would cut in two, if any."""
        if sequence.is_whole:
            return range(len(sequence.token_ids) if end < len(sequence.token_ids) else 0)
        media = sequence.media if self.capacity.two_way_tokens else ()
        return next(filter(None, (each.run_across(end) for each in media)), range(0))

    def _publish(self, sequence: Sequence, end: int) -> None:
        if self.capacity.caches_prefixes and end - end % BLOCK_TOKENS > sequence.num_computed:
            self.kv.publish(sequence, sequence.num_computed, end)

    def _first_blocked(self, sequence: Sequence, end: int) -> int:
        """Asks for the images before `end`, and returns where the first missing one starts."""
        for media_range in () if sequence.shares_cross else sequence.media:
            if media_range.start >= end or media_range.end <= sequence.num_computed:
                continue
            if media_range not in sequence.pinned:
                # Once one image finds no room, later ones wait too, or it might never get any.
                share = self.images.is_small(media_range)
                if share in self._full_shares or not self.images.pin(media_range):
                    self._full_shares.add(share)
                    return media_range.start
                sequence.pinned.add(media_range)
            if media_range.key in self.images.pending:
                return media_range.start
        return end

    def _adopt_cached_blocks(self, sequence: Sequence) -> None:
        # Only a first chunk fills an encoder's keys, so without those it cannot be passed over.
        may_adopt = self.capacity.caches_prefixes and self.kv.adopt_cross(sequence)
        if not (may_adopt and sequence.reads_cache and sequence.num_pending > 1):
            return
        cached = self.kv.cached_tokens(sequence)
        cached = self.states.cached_tokens(sequence, cached) if self.states else cached
        if cached > sequence.num_computed:
            if self.states:
                self.states.adopt(sequence, cached)
            self.kv.adopt(sequence, cached)
            sequence.num_cached += cached - sequence.num_computed
            sequence.num_computed = cached
            self._unpin(sequence, up_to=cached)

    def _unpin(self, sequence: Sequence, up_to: int) -> None:
        for media_range in sequence.media:
            if media_range in sequence.pinned and media_range.end <= up_to:
                sequence.pinned.remove(media_range)
                self.images.unpin(media_range)

    def _release(self, sequence: Sequence) -> None:
        self.kv.release(sequence)
        if self.states:
            self.states.release(sequence)
        self._unpin(sequence, up_to=len(sequence.token_ids))
        sequence.num_computed = sequence.num_cached = 0
