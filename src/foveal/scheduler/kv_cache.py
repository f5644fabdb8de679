"""Keeps each sequence's block tables. It counts blocks, and never sees what is in them.

Layers with the same window form groups of equal size, so that one pool of blocks serves them all.
A sequence has a table for each group, and a window's table gives up the blocks that fall behind it.
An encoder-decoder has one more table, for its encoder's keys, which its first chunk fills whole.
"""

from array import array
from collections.abc import Callable, Hashable
from collections.abc import Sequence as Items
from typing import TypeAlias

from foveal.backends.ops import BLOCK_TOKENS, NULL_BLOCK
from foveal.scheduler.block_pool import BlockPool
from foveal.scheduler.sequence import Sequence

Holds: TypeAlias = Callable[[Hashable], bool]  # Whether some cache has this content.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def peak_blocks(length: int, windows: Items[int], step_tokens: int) -> int:
    """The most blocks that a sequence of this length holds at once. A window may straddle one."""
    whole = blocks_for(length)
    return sum(min(whole, blocks_for(w + step_tokens) + 1) if w else whole for w in windows)


class KVCacheManager:
    def __init__(self, blocks: int, windows: Items[int], cross_blocks: int = 0) -> None:
        """`windows` has each group's window, or 0 for full attention."""
        # An encoder's keys are large and seldom wanted twice, so they are not worth new memory.
        self.pool = BlockPool(blocks, grows=not cross_blocks)
        self.windows, self._cross_blocks = windows, cross_blocks
        self.unwritten: set[int] = set()  # Blocks that are published, and wait for their step.

    def held(self, sequence: Sequence) -> int:
        tables = (*sequence.tables, sequence.cross_table)
        return sum(len(table) - table.count(NULL_BLOCK) for table in tables)

    def missing(self, sequence: Sequence, end: int) -> list[int]:
        """The blocks that each table lacks. A window takes them only up to the token `end`."""
        whole = max(end, len(sequence.token_ids))
        tables = zip(self.windows, sequence.tables, strict=True)
        return [max(0, blocks_for(end if w else whole) - len(table)) for w, table in tables]

    def allocate(self, sequence: Sequence, end: int) -> int:
        """Makes room for tokens up to `end`, or fewer if the pool runs out. Returns that end."""
        if min(map(len, sequence.tables)) * BLOCK_TOKENS >= max(end, len(sequence.token_ids)):
            return end
        while sum(missing := self.missing(sequence, end)) > self.pool.free:
            if (end := (end - 1) // BLOCK_TOKENS * BLOCK_TOKENS) <= sequence.num_computed:
                return sequence.num_computed
        for table, count in zip(sequence.tables, missing, strict=True):
            table.extend(self.pool.allocate() for _ in range(count))
        return end

    def allocate_cross(self, sequence: Sequence) -> None:
        missing = self._cross_blocks - len(sequence.cross_table)
        sequence.cross_table.extend(self.pool.allocate() for _ in range(missing))

    def adopt_cross(self, sequence: Sequence) -> bool:
        """Takes cached blocks if it has yet to fill its own. Returns whether it need fill none."""
        if not self._cross_blocks or sequence.shares_cross or sequence.num_computed:
            return True
        if all(map(self.pool.holds, contents := self._cross_contents(sequence))):
            self._free_before(sequence.cross_table, len(sequence.cross_table))
            sequence.cross_table = array("i", map(self.pool.share, contents))
            sequence.shares_cross = True
        return sequence.shares_cross

    def publish_cross(self, sequence: Sequence) -> None:
        for block, content in zip(
            sequence.cross_table, self._cross_contents(sequence), strict=True
        ):
            if self.pool.publish(block, content):
                self.unwritten.add(block)

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offers the blocks that these tokens complete to other sequences."""
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            for group, table in enumerate(sequence.tables):
                if self.pool.publish(table[index], (sequence.block_hash(index), group)):
                    self.unwritten.add(table[index])

    def holds(self, sequence: Sequence, index: int, group: int = 0) -> bool:
        return self.pool.holds((sequence.block_hash(index), group))

    def cached_tokens(self, sequence: Sequence, holds: Holds | None = None) -> int:
        """How far the prefix cache can take a sequence, short of the last token and its logits."""

        def has(index: int, group: int) -> bool:
            return (holds or self.pool.holds)((sequence.block_hash(index), group))

        start = sequence.num_computed // BLOCK_TOKENS
        end = (len(sequence.token_ids) - 1) // BLOCK_TOKENS
        for group in (g for g, window in enumerate(self.windows) if not window):
            end = next((i for i in range(start, end) if not has(i, group)), end)
        # A window needs only the blocks just before the end. A gap among those becomes the end.
        for index in reversed(range(start, end)):
            seeing = [g for g, w in enumerate(self.windows) if w and index >= _oldest(end, w)]
            if not seeing:
                break
            if not all(has(index, group) for group in seeing):
                end = index
        return end * BLOCK_TOKENS

    def contents(self, sequence: Sequence, tokens: int) -> list[Hashable]:
        """Those of the blocks that `adopt` would take."""
        end = tokens // BLOCK_TOKENS
        return [
            (sequence.block_hash(index), group)
            for index in range(sequence.num_computed // BLOCK_TOKENS, end)
            for group, window in enumerate(self.windows)
            if not window or index >= _oldest(end, window)
        ]

    def adopt(self, sequence: Sequence, tokens: int) -> None:
        """Takes the cached blocks up to `cached_tokens`, in the place of the sequence's own."""
        start, end = sequence.num_computed // BLOCK_TOKENS, tokens // BLOCK_TOKENS
        for group, (window, table) in enumerate(zip(self.windows, sequence.tables, strict=True)):
            oldest = _oldest(end, window) if window else 0
            self._free_before(table, min(oldest, start))
            first = max(start, oldest)
            shared = [self.pool.share((sequence.block_hash(i), group)) for i in range(first, end)]
            for own in table[start:end]:
                self.pool.release(own)
            table[start:end] = array("i", [NULL_BLOCK] * (first - start) + shared)

    def slide(self, sequence: Sequence) -> None:
        """Frees the blocks that no later token can see. They stay in the prefix cache."""
        for window, table in zip(self.windows, sequence.tables, strict=True):
            if 0 < window <= sequence.num_computed:
                self._free_before(table, (sequence.num_computed + 1 - window) // BLOCK_TOKENS)

    def release(self, sequence: Sequence) -> None:
        for table in (*sequence.tables, sequence.cross_table):
            self._free_before(table, len(table))
            del table[:]
        sequence.shares_cross = False

    def _cross_contents(self, sequence: Sequence) -> list[Hashable]:
        source = sequence.media[0].key, sequence.salt, sequence.adapter
        return [(source, index) for index in range(self._cross_blocks)]

    def _free_before(self, table: "array[int]", end: int) -> None:
        """Goes back to front, so that a cached prefix is evicted from its end."""
        while (end := end - 1) >= 0 and table[end] != NULL_BLOCK:
            self.pool.release(table[end])
            table[end] = NULL_BLOCK


def _oldest(block: int, window: int) -> int:
    """The oldest block that the first token of this one sees."""
    return max(0, block * BLOCK_TOKENS + 1 - window) // BLOCK_TOKENS
