"""Images: files, arrays, a document's pages, and embeddings that stand in for one."""

from __future__ import annotations

import bisect
import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from foveal.errors import InputError
from foveal.media.documents import Page, header_size, load_first_frame, pages_of
from foveal.media.images import is_array, pixel_digest, to_array
from foveal.media.limits import IMAGE_STALL
from foveal.media.resizing import Size
from foveal.media.tensors import read_tensor
from foveal.media.urls import Reach, decode_base64, is_remote, read_data_url
from foveal.prompts.modalities.base import BUDGET, Decoded, Modality, Room, Source, Terms
from foveal.utils import checks
from foveal.utils.arrays import Array
from foveal.utils.notices import warn_once

if TYPE_CHECKING:
    from foveal.models.processor import Item, Processor

LARGE_PIXELS = 16 << 20
LOW_DETAIL_TOKENS = 256
LEVELS = range(1, 1 << 17)
FIRST_FRAME_ONLY = (
    "an image has several pages or frames, and the model sees only the first, as %a in the reply's "
    "media tells. Send a TIFF in a `file` part, or an animation as a video"
)


class Images(Modality):
    name, pool, unit, stall = "image", "images", "an image", IMAGE_STALL
    parts: Mapping[str, str] = {
        **{kind: kind for kind in ("image_url", "image_pil", "image", "image_embeds", "file")},
        "input_image": "image_url",
        "input_file": "file",
    }
    fields = ("file_data", "file_id", "file_url")
    methods = ("process", "dummy")
    remedy = f"Send fewer images or pages, or lower {BUDGET}"
    hints = ("width", "height")

    def from_data(self, data: Any) -> list[Source]:
        if isinstance(data, Mapping):
            return _embeddings_by_column(data)
        if is_array(data):
            array = to_array(data)
            data = list(array) if _are_embeddings(array) or array.ndim == 4 else [array]
        return [_image(item) for item in (data if isinstance(data, list | tuple) else [data])]

    def from_part(self, part: Mapping[str, Any]) -> list[Source]:
        if (key := self.parts[part["type"]]) == "file":
            return _pages(part)
        if key != "image_embeds" or (value := part.get(key, part.get("url"))) is None:
            return super().from_part(part)
        entries = value if isinstance(value, Mapping) else {key: value}
        source = _embeddings({name: _decoded(each) for name, each in entries.items()})
        return [source.labelled(part.get("uuid"))]

    def read_file(self, data: bytes, name: str) -> tuple[dict[str, Any], str]:
        (first := pages_of(data)[0]).load()
        notice = f"the model sees only the first frame of {name[:200]!r}"
        part = {"type": "file", "file": {"file_data": data, "filename": name}}
        return part, notice if first.omitted_frames else ""

    def least_tokens(self, processor: Processor, reach: Reach, source: Source, terms: Terms) -> int:
        """This goes by the header. A remote or bad image gives 0."""
        data = source.data
        with suppress(InputError):
            if source.strings_are_urls and isinstance(data, str):
                data = None if is_remote(data) else self.fetched(data, reach)
            if (size := header_size(data)) and all(size):
                sizes = {size, (size[1], size[0])}
                return min(
                    self._tokens(processor, s, self._fitted(processor, terms, s)) for s in sizes
                )
        return 0

    def queue(self, data: object) -> tuple[str, object]:
        """A PDF can take minutes and a huge photo seconds, so each has its own queue."""
        if isinstance(data, Page) and data.drawn_from:
            return "PDF", data.drawn_from
        is_large = math.prod(header_size(data) or ()) > LARGE_PIXELS
        return "large image" if is_large else self.name, None

    def decode(self, data: object, processor: Processor, terms: Terms, room: Room) -> Decoded:
        image, omitted = load_first_frame(data)
        options = self._fitted(processor, terms, image.size)
        room(self._tokens(processor, image.size, options))
        if omitted:
            warn_once(FIRST_FRAME_ONLY, "omitted_frames")

        def process() -> Item:
            item = processor.process(image, options)
            return replace(item, original_size=image.size, omitted_frames=omitted)

        return Decoded(pixel_digest(image) + b"%d" % omitted, options, process)

    def dummy(self, processor: Processor, terms: Terms, hints: Mapping[str, int]) -> Item:
        size = self.hinted_size(hints)
        return processor.dummy(self._fitted(processor, terms, size), size)

    def _fitted(self, processor: Processor, terms: Terms, size: Size | None) -> Any:
        """Returns the most detailed options that keep an image of this size within the budget."""
        tokens, options = partial(self._tokens, processor, size), terms.options
        most = min(terms.budget or math.inf, LOW_DETAIL_TOKENS if terms.is_low_detail else math.inf)
        if most < math.inf and tokens(options) > most:
            level = bisect.bisect(LEVELS, most, key=lambda n: tokens(processor.coarser(options, n)))
            options = processor.coarser(options, max(level, 1))
            terms.require_budget(tokens(options))
        return options

    def _tokens(self, processor: Processor, size: Size | None, options: Any) -> int:
        return processor.slots(self.name, processor.dummy(options, size))


def _pages(part: Mapping[str, Any]) -> list[Source]:
    """Returns a source for each page. The fields are nested under `file`, or in the part itself."""
    given = {key: value for key, value in part.items() if value is not None}
    fields = given | checks.mapping("file", given.get("file"))
    name = "the file"
    if (filename := fields.get("filename")) is not None:
        name += f" {checks.string('filename', filename)[:200]!r}"
    with checks.naming(name):
        # Pages are counted before the prompt is rendered, so the content itself must be here.
        for key in ("file_id", "file_url", "uuid"):
            if fields.get(key) is not None:
                raise InputError(f"{key} is not supported; send its content as file_data")
        blank = Source().labelled(None, fields.get("detail"))
        pages = pages_of(_file_bytes(fields.get("file_data")))
    return [
        replace(blank, data=page, origin=f"page {number} of {name}")
        for number, page in enumerate(pages, 1)
    ]


def _file_bytes(data: object) -> bytes:
    if isinstance(data, bytes | bytearray):
        return bytes(data)
    if not isinstance(data, str):
        raise InputError(f"file_data must be a data URL, base64 or bytes, not {reprlib.repr(data)}")
    return read_data_url(data) if ":" in data else decode_base64(data)


def _image(item: object) -> Source:
    if is_array(item) and (array := to_array(item)).ndim == 2 and array.dtype.kind == "f":
        return Source(embeddings=array)
    return Source(item)


def _are_embeddings(array: Array) -> bool:
    return array.ndim == 3 and array.dtype.kind == "f" and array.shape[-1] > 4


def _embeddings_by_column(data: Mapping[str, Any]) -> list[Source]:
    columns = {key: _one_per_image(key, value) for key, value in data.items()}
    joined, grids = data.get("image_embeds"), columns.get("image_grid_thw")
    if grids and is_array(joined) and (array := to_array(joined)).ndim == 2:
        # Qwen's embeddings come concatenated, so they are split in proportion to the grids.
        sizes = [[checks.integer("image_grid_thw", n, 1) for n in _numbers(grid)] for grid in grids]
        ends = np.cumsum([np.prod(size, dtype=float) for size in sizes])
        columns["image_embeds"] = np.split(
            array, np.rint(ends[:-1] / ends[-1] * len(array)).astype(int)
        )
    if len({len(column) for column in columns.values()}) != 1:
        raise InputError("a dict of image embeddings needs one entry per image under each key")
    rows = zip(*columns.values(), strict=True)
    return [_embeddings(dict(zip(columns, row, strict=True))) for row in rows]


def _embeddings(entries: dict[str, Any]) -> Source:
    embeddings = entries.pop("image_embeds", None)
    if not is_array(embeddings):
        raise InputError("image_embeds must be an array or a tensor")
    array = to_array(embeddings)
    if _are_embeddings(array):  # The shape is [view, token, width].
        array = array.reshape(-1, array.shape[2])
    extras = {k: to_array(v).ravel().tolist() if is_array(v) else v for k, v in entries.items()}
    return Source(embeddings=array, extras=extras)


def _numbers(grid: object) -> list[Any]:
    return checks.items("image_grid_thw", to_array(grid).tolist() if is_array(grid) else grid)


def _one_per_image(key: str, value: object) -> list[Any]:
    return list(np.atleast_1d(to_array(value))) if is_array(value) else checks.items(key, value)


def _decoded(value: object) -> object:
    if not isinstance(value, str):
        return value
    with checks.naming("image_embeds"):
        return read_tensor(decode_base64(value))
