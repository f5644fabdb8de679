"""Sorts layers into groups that share a block table. A block holds 16 tokens of one group."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from foveal.backends.ops import KVShape
from foveal.errors import ModelError
from foveal.layers.block import CacheSpec

MOST_PADDING = 1.125  # Groups are of one size, so a kind's last group may have unused places.


class KVLayout(NamedTuple):
    shape: KVShape  # The layers and heads of one block.
    windows: tuple[int, ...]  # For each group.
    places: tuple[tuple[int, int], ...]  # For each layer: its group, and its place in the block.

    @classmethod
    def of(cls, specs: Sequence[CacheSpec], max_length: int) -> "KVLayout":
        if len({spec[:2] for spec in specs}) > 1:
            raise ModelError("layers whose KV heads differ in number or size are not supported")
        windows = [spec.window if spec.window < max_length else 0 for spec in specs]
        counts = Counter(windows).values()

        def groups(size: int) -> int:
            return sum(-(-count // size) for count in counts)

        sizes = range(1, max(counts) + 1)
        size = min((s for s in sizes if s * groups(s) <= MOST_PADDING * len(specs)), key=groups)
        numbers: dict[tuple[int, int], int] = {}
        places = []
        for layer, window in enumerate(windows):
            nth, place = divmod(windows[:layer].count(window), size)
            places.append((numbers.setdefault((window, nth), len(numbers)), place))
        return cls(KVShape(size, *specs[0][:2]), tuple(w for w, _ in numbers), tuple(places))

    @property
    def null_blocks(self) -> int:
        """A window's table names a block of zeros wherever it has given one up."""
        return int(any(self.windows))
