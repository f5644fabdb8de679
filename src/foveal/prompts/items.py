"""From an image's or a video's source to its processed item and its cache key."""

import hashlib
from collections import OrderedDict
from functools import partial
from typing import Any, cast

import numpy as np

from foveal import checks
from foveal.arrays import Array, Floats
from foveal.errors import InputError
from foveal.media.images import FILE_TYPES, is_array, load_image
from foveal.media.urls import read_url, read_video_url
from foveal.media.videos import has_metadata, load_video
from foveal.models.processor import Item, Processor
from foveal.options import EngineOptions
from foveal.prompts.sources import Source


class ItemCache:
    """Keeps the most recently used items, within a number of bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._items: OrderedDict[str, Item] = OrderedDict()

    def get(self, key: str) -> Item | None:
        if key in self._items:
            self._items.move_to_end(key)
        return self._items.get(key)

    def add(self, key: str, item: Item) -> Item:
        if item.nbytes <= self.capacity:
            self._items[key] = item
            self.size += item.nbytes
        while self.size > self.capacity:
            self.size -= self._items.popitem(last=False)[1].nbytes
        return item

    def clear(self) -> None:
        self._items.clear()
        self.size = 0


class ItemLoader:
    def __init__(self, processor: Processor, width: int, options: EngineOptions) -> None:
        self.processor = processor
        self.cache = ItemCache(int(options.mm_processor_cache_gb * 2**30))
        self._width = width
        self._options = options

    def load(self, modality: str, source: Source, options: Any) -> tuple[str, Item]:
        """The key covers the content (or the caller's uuid), its shape, and every option."""
        key = None if source.uuid is None else _key(modality, "uuid", source.uuid, options)
        if key and (item := self.cache.get(key)):
            return key, item

        if source.embeddings is not None:
            embeddings = self._checked(source.embeddings)
            item = self.processor.from_embeddings(embeddings, source.extras, options)
            if key:
                return key, self.cache.add(key, item)
            return _key("embeddings", item.text, source.extras, content=embeddings.tobytes()), item

        if source.data is None:
            raise InputError(f"the uuid {source.uuid!r} is not cached" if key else "it is missing")
        data = self._fetched(source.data, modality) if source.strings_are_urls else source.data
        if modality == "video":
            video = load_video(data)
            key = key or _key("frames", options, content=video.digest())
            process = partial(self.processor.process_video, video)
        else:
            image = load_image(data)
            key = key or _key("pixels", image.size, options, content=image.tobytes())
            process = partial(self.processor.process, image)
        return key, self.cache.get(key) or self.cache.add(key, process(options))

    def _fetched(self, data: object, modality: str) -> object:
        """With every URL replaced by its bytes. Within a video, a URL is that of a frame."""
        if isinstance(data, str):
            read = read_video_url if modality == "video" else read_url
            return read(data, self._options.allowed_local_media_path)
        if modality == "video" and has_metadata(data):
            frames, metadata = cast(tuple[object, object], data)
            return self._fetched(frames, modality), metadata
        if modality == "video" and not (is_array(data) or isinstance(data, FILE_TYPES)):
            return [self._fetched(frame, "image") for frame in checks.items("a video", data)]
        return data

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
