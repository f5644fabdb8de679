"""The placeholder ranges of a prompt's media, and the positions of its tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.errors import InputError
from foveal.media.views import View
from foveal.models.processor import Item
from foveal.outputs import MediaReport
from foveal.utils.arrays import Indices


class LoadedItem(NamedTuple):
    """A processed item of a prompt, before its placeholder range is known."""

    modality: str
    key: str
    item: Item
    layout: str  # The item's text, with its label.
    slot_ids: list[int]  # The tokens of the layout that take embeddings, in order.
    # The number of slot tokens in the prompt's own text between the previous item and this one.
    typed_slots: int = 0

    @property
    def slots(self) -> int:
        return len(self.slot_ids)


@dataclass(frozen=True, eq=False)
class PlaceholderRange:
    """An item's tokens, from the first that takes an embedding to the last."""

    modality: str
    key: str
    item: Item
    start: int
    is_embedding: NDArray[np.bool_]  # The other tokens in the range, such as row breaks, are text.

    @property
    def end(self) -> int:
        return self.start + len(self.is_embedding)

    @cached_property
    def num_embeddings(self) -> int:
        return int(self.is_embedding.sum())

    def run_across(self, cut: int) -> range:
        at = cut - self.start
        if not 0 < at < len(self.is_embedding) or not self.is_embedding[at - 1 : at + 1].all():
            return range(0)
        gaps = np.concatenate([[-1], np.flatnonzero(~self.is_embedding), [len(self.is_embedding)]])
        after = np.searchsorted(gaps, at)
        return range(self.start + gaps[after - 1] + 1, self.start + gaps[after])

    @property
    def report(self) -> MediaReport:
        item, views = self.item, self.item.views
        size = item.size or next((view.size for view in views if isinstance(view, View)), None)
        seen = item.original_size, size, item.frames, len(views)
        rest = item.omitted_frames, item.omitted_audio, item.seconds
        return MediaReport(self.modality, *seen, self.num_embeddings, self.start, *rest)


@dataclass(frozen=True, eq=False)
class AttendedItem(PlaceholderRange):
    """An encoder-decoder's item. It goes with the first token, and takes the place of none."""

    start: int = 0
    is_embedding: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(1, bool))
    rows: int = 0  # Of the encoder's output.

    @cached_property
    def num_embeddings(self) -> int:
        return self.rows


def locate(
    ids: list[int], items: Sequence[LoadedItem], slot_ids: Collection[int]
) -> list[PlaceholderRange]:
    """Finds each item's placeholder range, by assigning the prompt's slot tokens in order."""
    tokens = np.array(ids)
    is_slot = np.isin(tokens, list(slot_ids))
    places = np.flatnonzero(is_slot)
    ranges = []
    for loaded in items:
        own, places = np.split(places[loaded.typed_slots :], [loaded.slots])
        if tokens[own].tolist() != loaded.slot_ids:
            raise InputError("the prompt's tokens do not hold the layouts of its media")
        # The key includes the count, so cached embeddings always have the length of their range.
        key, mask = f"{loaded.key}:{len(own)}", is_slot[own[0] : own[-1] + 1]
        ranges.append(PlaceholderRange(loaded.modality, key, loaded.item, int(own[0]), mask))
    return ranges


class Positions:
    """The M-RoPE positions of a prompt in which some item has positions of its own.

    They follow from the prompt alone, so neither a cache hit nor a preemption can lose them.
    """

    def __init__(self, ranges: Sequence[PlaceholderRange]) -> None:
        pieces, done, self._next = [], 0, 0
        for placeholder in ranges:
            if (relative := placeholder.item.positions) is not None:
                pieces.append(self._counting(0, placeholder.start - done, relative.shape[1]))
                pieces.append(relative + self._next + placeholder.start - done)
                done, self._next = placeholder.end, int(pieces[-1].max()) + 1
        self._known = np.concatenate(pieces)

    def __getitem__(self, tokens: slice) -> Indices:
        """Returns [token, axis]. After the last item, positions count up, through the answer."""
        known, axes = self._known.shape
        if tokens.start >= known and tokens.stop == tokens.start + 1:  # As in every decode step.
            return np.array([[self._next + tokens.start - known] * axes], np.int32)
        later = self._counting(max(tokens.start - known, 0), tokens.stop - known, axes)
        return np.concatenate([self._known[tokens], later])

    def _counting(self, start: int, end: int, axes: int) -> Indices:
        return np.arange(start, end, dtype=np.int32)[:, None].repeat(axes, 1) + self._next
