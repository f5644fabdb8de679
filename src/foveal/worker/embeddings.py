"""The embeddings of media, on each rank, where its decoder will read them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from foveal.backends.backend import DeviceBuffer, Group
from foveal.errors import ModelError
from foveal.utils.arrays import Floats, Indices


class Place(Protocol):
    """The memory in which a back end holds values."""

    def zeros(self, rows: int, width: int) -> DeviceBuffer: ...

    def upload(self, values: Floats) -> DeviceBuffer: ...

    def download(self, values: DeviceBuffer) -> Floats: ...


class HostMemory:
    def zeros(self, rows: int, width: int) -> Floats:
        return np.zeros((rows, width), np.float32)

    def upload(self, values: Floats) -> Floats:
        return values

    download = upload


class Encoded(NamedTuple):
    """One view of an item."""

    view: int
    rows: int


class Embedded(NamedTuple):
    """Tokens of a chunk that take an item's embeddings, from its row `first` on."""

    rows: Indices
    key: str
    first: int
    modality: str


class Embeddings:
    def __init__(self, place: Place, width: int, partners: Group | None = None) -> None:
        """`partners` are the ranks that encode the other views, if this one does not do all."""
        self.place, self.width, self._partners = place, width, partners
        self._views: dict[str, dict[int, DeviceBuffer]] = {}
        self.items: dict[str, DeviceBuffer] = {}

    def keep_view(self, key: str, view: int, values: DeviceBuffer) -> None:
        if values.shape[1] != self.width:
            raise ModelError(
                f"the encoder's embeddings are {values.shape[1]} wide, and not {self.width}"
            )
        self._views.setdefault(key, {})[view] = values

    def gather(self, key: str, views: Sequence[Encoded]) -> None:
        """Makes the item of these views. Others' are zeros here, so the sum has them exactly."""
        own = self._views.pop(key, {})
        item = self._stacked([(own.get(view), rows) for view, rows in views])
        if self._partners:
            self._partners.all_reduce(item)
        self.items[key] = item

    def put(self, key: str, values: Floats) -> None:
        self.items[key] = self.place.upload(values)

    def read(self, key: str) -> Floats:
        return self.place.download(self.items[key])

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._views.pop(key, None)
            self.items.pop(key, None)

    def pick(self, wanted: Iterable[Embedded]) -> DeviceBuffer:
        parts = [(self.items[key][first : first + len(r)], len(r)) for r, key, first, _ in wanted]
        return self._stacked(parts)

    def _stacked(self, parts: Sequence[tuple[DeviceBuffer | None, int]]) -> DeviceBuffer:
        if len(parts) == 1 and parts[0][0] is not None:
            return parts[0][0]
        stacked, start = self.place.zeros(sum(rows for _, rows in parts), self.width), 0
        for values, rows in parts:
            if values is not None:
                stacked[start : start + rows] = values
            start += rows
        return stacked
