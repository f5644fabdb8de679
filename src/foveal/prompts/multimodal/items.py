"""Loads an image or a video from its source, processes it, and caches the result."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from foveal.errors import InputError
from foveal.media.decoding.image_file import FILE_TYPES
from foveal.media.documents import Page, header_size, load_first_frame
from foveal.media.images import exclusive, is_array, pixel_digest
from foveal.media.limits import FILE_BYTES
from foveal.media.resizing import Size
from foveal.media.urls import Reach, is_remote, read_url, read_video_url, require_listable
from foveal.media.videos import has_metadata, load_video
from foveal.models.processor import Item, Processor
from foveal.options import EngineOptions
from foveal.prompts.multimodal.budget import Budget
from foveal.prompts.multimodal.decode_queue import CLAIM, Claim
from foveal.prompts.multimodal.sources import Source
from foveal.utils import checks
from foveal.utils.arrays import Array, Floats
from foveal.utils.notices import warn_once

LARGE_PIXELS = 16 << 20
MAX_UUIDS = 1 << 16
FIRST_FRAME_ONLY = (
    "an image has several pages or frames, and the model sees only the first, as %a in the reply's "
    "media tells. Send a TIFF in a `file` part, or an animation as a video"
)


class Terms(NamedTuple):
    """Everything that a cache key covers, apart from the item's content."""

    options: Any
    budget: Budget
    salt: str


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
        self.processor = processor
        self.cache = ItemCache(int(options.mm_processor_cache_gb * 2**30))
        self._width = width
        self._options = options
        self._reach = Reach.of(options)

    def load(
        self, modality: str, source: Source, terms: Terms, require_room: Callable[[int], None]
    ) -> tuple[str, Item]:
        """Returns a key and the item. The key hashes the content, as callers' uuids may clash."""
        if source.embeddings is not None:
            key, item = self._from_embeddings(source.embeddings, source, terms)
        elif source.data is not None:
            key, item = self._from_pixels(modality, source, terms, require_room)
        else:
            return self._from_uuid(modality, source.uuid, terms)
        if source.uuid is not None:
            self.cache.name(_key(modality, source.uuid, terms), key)
        return key, item

    def least_tokens(self, source: Source, terms: Terms) -> int:
        """Bounds an image's tokens from below by its header. A remote or bad image gives 0."""
        data = source.data
        with suppress(InputError):
            if source.strings_are_urls and isinstance(data, str):
                data = None if is_remote(data) else read_url(data, self._reach)
            if (size := header_size(data)) and all(size):
                return min(self._fitted(each, terms)[1] for each in {size, (size[1], size[0])})
        return 0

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
        item = self.processor.from_embeddings(embeddings, source.extras, terms.options)
        terms.budget.require(len(embeddings))
        key = _key("embeddings", source.extras, terms, content=embeddings.tobytes())
        return key, item if source.uuid is None else self.cache.add(key, item)

    def _from_pixels(
        self, modality: str, source: Source, terms: Terms, require_room: Callable[[int], None]
    ) -> tuple[str, Item]:
        data = self._fetched(source.data, modality) if source.strings_are_urls else source.data
        processor, options = self.processor, terms.options

        def vet(size: Size, frames: int) -> None:
            require_room(processor.slots(modality, processor.dummy_video(options, size, frames)))

        # A video or a PDF can take minutes and a huge photo seconds, so each has its own queue.
        is_large = modality == "image" and math.prod(header_size(data) or ()) > LARGE_PIXELS
        pdf = data.drawn_from if isinstance(data, Page) else None
        kind = "PDF" if pdf else "large image" if is_large else modality
        claim = CLAIM.get() or Claim()
        with claim.queue.turn(claim, kind, pdf), exclusive(data):
            if modality == "video":
                video = load_video(data, vet)
                size, omitted, content = video.size, 0, video.digest()
                process, has_audio = partial(processor.process_video, video), video.has_audio
            else:
                image, omitted = load_first_frame(data)
                options, tokens = self._fitted(image.size, terms)
                require_room(tokens)
                size, content = image.size, pixel_digest(image)
                process, has_audio = partial(processor.process, image), False
                if omitted:
                    warn_once(FIRST_FRAME_ONLY, "omitted_frames")
            key = _key(modality, options, omitted, terms.salt, content=content)
            if not (item := self.cache.get(key)):
                item = replace(
                    process(options),
                    original_size=size,
                    omitted_frames=omitted,
                    omitted_audio=has_audio,
                )
            claim.queue.charge(claim, item.nbytes)
            return key, self.cache.add(key, item)

    def _fitted(self, size: Size, terms: Terms) -> tuple[Any, int]:
        """Returns the options for an image of this size, and the tokens that it then takes."""
        options = terms.budget.fit(self.processor, terms.options, size)
        return options, self.processor.slots("image", self.processor.dummy(options, size))

    def _fetched(self, data: object, modality: str) -> object:
        """Replaces every URL with its bytes. In a list of frames, each URL is one frame."""
        if isinstance(data, str):
            read = read_video_url if modality == "video" else read_url
            return read(data, self._reach)
        if modality == "video" and has_metadata(data):
            frames, metadata = cast(tuple[object, object], data)
            return self._fetched(frames, modality), metadata
        if modality == "video" and not (is_array(data) or isinstance(data, FILE_TYPES)):
            return self._fetched_frames(checks.items("a video", data))
        return data

    def _fetched_frames(self, frames: list[object]) -> list[object]:
        require_listable(sum(isinstance(frame, str) for frame in frames))
        total = 0
        for number, frame in enumerate(frames):
            if isinstance(frame, str):
                try:
                    frames[number] = data = read_url(frame, self._reach)
                except InputError as error:
                    raise InputError(f"frame {number}: {error}") from error
                total += len(data)
                FILE_BYTES.require(total, f"up to frame {number}, it has {total} bytes")
        return frames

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
