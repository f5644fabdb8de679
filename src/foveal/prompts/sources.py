"""The many ways to hand over an image, reduced to one."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from foveal import checks
from foveal.arrays import Array
from foveal.errors import InputError
from foveal.media.images import is_array, to_array
from foveal.media.urls import decode_base64


@dataclass(frozen=True)
class Source:
    """An image, a URL or embeddings, not yet read. With none of them, the uuid must be cached."""

    image: object = None
    url: str | None = None
    embeddings: Array | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    uuid: str | None = None


def prompt_sources(multi_modal_data: object, multi_modal_uuids: object) -> list[Source]:
    data = checks.mapping("multi_modal_data", multi_modal_data, ["image"]).get("image")
    uuids = checks.mapping("multi_modal_uuids", multi_modal_uuids, ["image"]).get("image")
    sources = _sources(data)
    if uuids is None:
        return sources
    uuids = [uuids] if isinstance(uuids, str) else checks.items("multi_modal_uuids", uuids)
    sources = sources or [Source()] * len(uuids)
    if len(uuids) != len(sources):
        raise InputError(f"there are {len(uuids)} multi_modal_uuids for {len(sources)} images")
    return [replace(source, uuid=_uuid(uuid)) for source, uuid in zip(sources, uuids, strict=True)]


def chat_source(kind: str, part: Mapping[str, Any]) -> Source:
    uuid = _uuid(part.get("uuid"))
    value = part.get("image_url" if kind == "input_image" else kind, part.get("url"))
    if kind == "image_embeds" and value is not None:
        entries = value if isinstance(value, Mapping) else {"image_embeds": value}
        return replace(_embeddings({k: _decoded(v) for k, v in entries.items()}), uuid=uuid)
    if isinstance(value, Mapping):
        value = value.get("url")
    # A string in a message is never a path, so that a message cannot read local files.
    return Source(url=value, uuid=uuid) if isinstance(value, str) else Source(value, uuid=uuid)


def _sources(data: object) -> list[Source]:
    if data is None:
        return []
    if isinstance(data, Mapping):
        columns = {key: _one_per_image(key, value) for key, value in data.items()}
        if len({len(column) for column in columns.values()}) != 1:
            raise InputError("a dict of image embeddings needs one entry per image under each key")
        rows = zip(*columns.values(), strict=True)
        return [_embeddings(dict(zip(columns, row, strict=True))) for row in rows]
    if is_array(data):
        array = to_array(data)
        stacked_embeddings = array.ndim == 3 and array.dtype.kind == "f" and array.shape[2] > 4
        data = list(array) if stacked_embeddings or array.ndim == 4 else [array]
    return [_source(item) for item in (data if isinstance(data, list | tuple) else [data])]


def _source(item: object) -> Source:
    if is_array(item) and (array := to_array(item)).ndim == 2 and array.dtype.kind == "f":
        return Source(embeddings=array)
    return Source(item)


def _embeddings(entries: dict[str, Any]) -> Source:
    embeddings = entries.pop("image_embeds", None)
    if not is_array(embeddings):
        raise InputError("image_embeds must be an array or a tensor")
    extras = {k: to_array(v).tolist() if is_array(v) else v for k, v in entries.items()}
    return Source(embeddings=to_array(embeddings), extras=extras)


def _one_per_image(key: str, value: object) -> list[Any]:
    return list(np.atleast_1d(to_array(value))) if is_array(value) else checks.items(key, value)


def _decoded(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return np.lib.format.read_array(io.BytesIO(decode_base64(value)), allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise InputError(f"image_embeds as text must be a .npy file in base64: {error}") from error


def _uuid(value: object) -> str | None:
    return None if value is None else checks.string("a uuid", value)
