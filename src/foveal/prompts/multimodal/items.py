"""Loads an item from its source, processes it, and caches the result."""

import hashlib
import threading
from collections import OrderedDict

import numpy as np

from foveal.errors import InputError
from foveal.media.images import exclusive
from foveal.media.urls import Reach
from foveal.models.processor import Item, Processor
from foveal.options import EngineOptions
from foveal.prompts.modalities.base import Modality, Room, Source, Terms
from foveal.prompts.multimodal.decode_queue import CLAIM, Claim
from foveal.utils.arrays import Array, Floats

MAX_UUIDS = 1 << 16


class ItemCache:
    """An LRU cache of processed items, limited in bytes. It also maps callers' uuids to keys."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.queries = self.hits = 0
        self._items: OrderedDict[str, Item] = OrderedDict()
        self._named: OrderedDict[str, str | None] = OrderedDict()  # None marks an ambiguous uuid.
        self._lock = threading.Lock()

    def get(self, key: str) -> Item | None:
        with self._lock:
            self.queries += 1
            if key in self._items:
                self.hits += 1
                self._items.move_to_end(key)
            return self._items.get(key)

    def add(self, key: str, item: Item) -> Item:
        with self._lock:
            if item.nbytes <= self.capacity and key not in self._items:
                self._items[key] = item
                self.size += item.nbytes
            while self.size > self.capacity:
                self.size -= self._items.popitem(last=False)[1].nbytes
        return item

    def name(self, name: str, key: str) -> None:
        with self._lock:
            self._named[name] = key if self._named.pop(name, key) == key else None
            if len(self._named) > MAX_UUIDS:
                self._named.popitem(last=False)

    def key_of(self, name: str) -> str | None:
        """Returns the key that a uuid names: None if it has named several, and "" if none."""
        with self._lock:
            if name in self._named:
                self._named.move_to_end(name)
            return self._named.get(name, "")

    def clear(self) -> None:
        with self._lock:
            self._named.clear()
            self._items.clear()
            self.size = 0


class ItemLoader:
    """Turns sources into processed items, through the cache. It is thread-safe."""

    def __init__(self, processor: Processor, width: int, options: EngineOptions) -> None:
        self._processor = processor
        self.cache = ItemCache(int(options.mm_processor_cache_gb * 2**30))
        self._width = width
        self._options = options
        self.reach = Reach.of(options)

    def load(
        self, modality: Modality, source: Source, terms: Terms, room: Room
    ) -> tuple[str, Item]:
        """Returns a key and the item. The key hashes the content, as callers' uuids may clash."""
        if source.embeddings is not None:
            key, item = self._from_embeddings(source.embeddings, source, terms)
        elif source.data is not None:
            key, item = self._from_data(modality, source, terms, room)
        else:
            return self._from_uuid(modality.name, source.uuid, terms)
        if source.uuid is not None:
            self.cache.name(_key(modality.name, source.uuid, terms), key)
        return key, item

    def _from_uuid(self, modality: str, uuid: str | None, terms: Terms) -> tuple[str, Item]:
        if uuid is None:
            raise InputError("it is missing: give its URL or its content, or a cached uuid")
        shown = f"the uuid {uuid[:200]!r}"
        if (key := self.cache.key_of(_key(modality, uuid, terms))) is None:
            raise InputError(f"{shown} has named different {modality}s, so send the {modality} too")
        if not (item := self.cache.get(key)):
            raise InputError(f"{shown} is not cached")
        return key, item

    def _from_embeddings(self, given: Array, source: Source, terms: Terms) -> tuple[str, Item]:
        embeddings = self._checked(given)
        item = self._processor.from_embeddings(embeddings, source.extras, terms.options)
        terms.require_budget(len(embeddings))
        key = _key("embeddings", source.extras, terms, content=embeddings.tobytes())
        return key, item if source.uuid is None else self.cache.add(key, item)

    def _from_data(
        self, modality: Modality, source: Source, terms: Terms, room: Room
    ) -> tuple[str, Item]:
        data = modality.fetched(source.data, self.reach) if source.strings_are_urls else source.data
        claim = CLAIM.get() or Claim()
        with claim.queue.turn(claim, *modality.queue(data)), exclusive(data):
            decoded = modality.decode(data, self._processor, terms, room)
            key = _key(modality.name, decoded.options, terms.salt, content=decoded.digest)
            item = self.cache.get(key) or decoded.process()
            claim.queue.charge(claim, item.nbytes)
            return key, self.cache.add(key, item)

    def _checked(self, embeddings: Array) -> Floats:
        if not self._options.enable_mm_embeds:
            raise InputError("it is an array of embeddings, and those need enable_mm_embeds=True")
        if embeddings.dtype.kind != "f" or embeddings.shape[1:] != (self._width,):
            raise InputError(
                f"its embeddings must be floats of shape (tokens, {self._width}), "
                f"not {embeddings.dtype} of shape {embeddings.shape}"
            )
        copy = embeddings.astype(np.float32, order="C")
        if not np.isfinite(copy).all():
            raise InputError("its embeddings hold NaN or infinity")
        return copy


def _key(*description: object, content: bytes = b"") -> str:
    digest = hashlib.blake2b(ascii(description).encode(), digest_size=20)
    digest.update(content)
    return digest.hexdigest()
