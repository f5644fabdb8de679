"""Reduces the many ways to pass an image or a video to one type, `Source`."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from foveal.errors import InputError
from foveal.media.documents import pages_of
from foveal.media.images import is_array, to_array
from foveal.media.tensors import read_tensor
from foveal.media.urls import decode_base64, read_data_url
from foveal.media.videos import has_metadata
from foveal.prompts.messages import CONTENT_KEYS
from foveal.utils import checks
from foveal.utils.arrays import Array

MODALITIES = ("image", "video")


@dataclass(frozen=True)
class Source:
    """An unread image or video, or its embeddings. With neither, `uuid` names a cached item."""

    data: object = None
    # A string in a message is a URL and never a path, so that a message cannot read local files.
    strings_are_urls: bool = False
    embeddings: Array | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    uuid: str | None = None
    is_low_detail: bool = False
    origin: str = ""  # Errors add this to the item's number, as in "page 2 of the file".


Sources: TypeAlias = dict[str, list[Source]]  # By modality, in the prompt's order.


def require_modality(modality: str, taken: Collection[str], why: str = "") -> None:
    if modality not in taken:
        only = f", only {' and '.join(f'{name}s' for name in taken)}" if taken else ""
        raise InputError(f"this model takes no {modality}s{only}" + (why and f": {why}"))


def prompt_sources(multi_modal_data: object, multi_modal_uuids: object) -> Sources:
    data = checks.mapping("multi_modal_data", multi_modal_data, MODALITIES)
    uuids = checks.mapping("multi_modal_uuids", multi_modal_uuids, MODALITIES)
    found = {"image": _images(data.get("image")), "video": _videos(data.get("video"))}
    named = {modality: _with_uuids(found[modality], uuids.get(modality)) for modality in found}
    return {modality: sources for modality, sources in named.items() if sources}


def chat_source(kind: str, part: Mapping[str, Any]) -> Source:
    uuid = _uuid(part.get("uuid"))
    value = part.get(CONTENT_KEYS.get(kind, kind), part.get("url"))
    if kind == "image_embeds" and value is not None:
        entries = value if isinstance(value, Mapping) else {"image_embeds": value}
        return replace(_embeddings({k: _decoded(v) for k, v in entries.items()}), uuid=uuid)
    if kind.startswith("video") and "detail" in part:
        raise InputError("a video part does not support 'detail'; see mm_processor_kwargs")
    detail = part.get("detail")
    if isinstance(value, Mapping):
        detail, value = value.get("detail", detail), value.get("url")
    return Source(value, strings_are_urls=True, uuid=uuid, is_low_detail=_is_low(detail))


def file_sources(part: Mapping[str, Any]) -> list[Source]:
    """Returns a source for each page. The fields are nested under `file`, or in the part itself."""
    given = {key: value for key, value in part.items() if value is not None}
    fields = given | checks.mapping("file", given.get("file"))
    name = "the file"
    if (filename := fields.get("filename")) is not None:
        name += f" {checks.string('filename', filename)[:200]!r}"
    try:
        # Pages are counted before the prompt is rendered, so the content itself must be here.
        for key in ("file_id", "file_url", "uuid"):
            if fields.get(key) is not None:
                raise InputError(f"{key} is not supported; send its content as file_data")
        is_low = _is_low(fields.get("detail"))
        pages = pages_of(_file_bytes(fields.get("file_data")))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return [
        Source(page, is_low_detail=is_low, origin=f"page {number} of {name}")
        for number, page in enumerate(pages, 1)
    ]


def _file_bytes(data: object) -> bytes:
    if isinstance(data, bytes | bytearray):
        return bytes(data)
    if not isinstance(data, str):
        raise InputError(f"file_data must be a data URL, base64 or bytes, not {reprlib.repr(data)}")
    return read_data_url(data) if ":" in data else decode_base64(data)


def _is_low(detail: object) -> bool:
    checks.one_of("detail", detail, (None, "auto", "low", "high", "original"))
    return detail == "low"


def _with_uuids(sources: list[Source], uuids: object) -> list[Source]:
    if uuids is None:
        return sources
    listed = [uuids] if isinstance(uuids, str) else checks.items("multi_modal_uuids", uuids)
    sources = sources or [Source()] * len(listed)
    if len(listed) != len(sources):
        raise InputError(f"there are {len(listed)} multi_modal_uuids for {len(sources)} items")
    return [replace(source, uuid=_uuid(uuid)) for source, uuid in zip(sources, listed, strict=True)]


def _videos(data: Any) -> list[Source]:
    """Lists a prompt's videos. A list of images is one video, and any other list is several."""
    if data is None:
        return []
    if isinstance(data, Mapping):
        raise InputError("embeddings can stand for an image, but not for a video")
    if is_array(data):
        return [Source(video) for video in (data if data.ndim == 5 else [data])]
    if has_metadata(data) or not isinstance(data, list | tuple):
        return [Source(data)]
    first: Any = data[0] if data else None
    is_frame = isinstance(first, Image.Image) or (is_array(first) and first.ndim < 4)
    return [Source(data)] if is_frame else [Source(video) for video in data]


def _images(data: object) -> list[Source]:
    if data is None:
        return []
    if isinstance(data, Mapping):
        return _embeddings_by_column(data)
    if is_array(data):
        array = to_array(data)
        data = list(array) if _are_embeddings(array) or array.ndim == 4 else [array]
    return [_image(item) for item in (data if isinstance(data, list | tuple) else [data])]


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
    try:
        return read_tensor(decode_base64(value))
    except InputError as error:
        raise InputError(f"image_embeds: {error}") from error


def _uuid(value: object) -> str | None:
    return None if value is None else checks.string("a uuid", value)
