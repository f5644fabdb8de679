"""Turns an item's media into the parts of a chat message. This runs on a pool's thread."""

import stat
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from foveal.batch.items import BatchItem
from foveal.errors import InputError
from foveal.media.decoding.image_file import open_image
from foveal.media.documents import Page, PageInFile, first_frame, split_pages
from foveal.media.images import load_image, pixel_digest
from foveal.media.kinds import HEAD_BYTES, has_pages, is_pdf
from foveal.media.limits import FILE_BYTES
from foveal.media.urls import Reach, read_url
from foveal.prompts.modalities import IMAGE, modality_of_file
from foveal.utils.text_file import decode_text

TEXT_SUFFIXES = (".txt", ".md", ".rst")


def media_parts(item: BatchItem, reach: Reach) -> list[dict[str, Any]]:
    """An item with one picture gets its `pixel_digest` too, as the engine decodes that."""
    parts = [_part(role, source, reach) for role, source in item.media]
    source, kind = _only_file(item), parts[0]["type"]
    if not isinstance(source, Path | PageInFile) or kind not in (IMAGE.name, "file"):
        return parts
    if kind == "file":
        item.pixel_digest = pixel_digest_of(item)
        return parts
    page = source if isinstance(source, PageInFile) else _picture(source)

    def load() -> Image.Image:
        image = page.load()
        item.pixel_digest = item.digest_with([pixel_digest(image)])
        return image

    return [{"type": "image", "image": replace(page, load=load)}]


def _picture(path: Path) -> Page:
    with suppress(InputError), open_image(path) as image:  # Loading will say what is wrong.
        return first_frame(image, path)
    return Page(partial(load_image, path))


def pixel_digest_of(item: BatchItem) -> str | None:
    """Decodes an item's one picture, or each page of its TIFF. No rating or tag changes it."""
    source = _only_file(item)
    with suppress(InputError):
        if isinstance(source, PageInFile):
            return item.digest_with([pixel_digest(source.load())])
        if isinstance(source, Path) and _is_picture(head := head_of(source)):
            loads = (
                [page.load for page in split_pages(source, head)]
                if has_pages(head)
                else [partial(load_image, source)]
            )
            return item.digest_with([pixel_digest(load()) for load in loads])
    return None


def head_of(source: object) -> bytes:
    if isinstance(source, Path):
        return _read(source, whole=False)
    return bytes(source[:HEAD_BYTES]) if isinstance(source, bytes | bytearray) else b""


def text_in(source: object) -> str | None:
    """The content of a file that is named as text."""
    if not (isinstance(source, Path) and source.suffix.lower() in TEXT_SUFFIXES):
        return None
    return decode_text(_read(source, whole=True)).strip()


def _is_picture(head: bytes) -> bool:
    return modality_of_file(head) is IMAGE and not is_pdf(head)


def _only_file(item: BatchItem) -> object:
    return item.media[0][1] if len(item.media) == 1 else None


def _part(role: str, source: Any, reach: Reach) -> dict[str, Any]:
    """An image or a video stays a path or a URL, for the engine to read when it has room."""
    if role == "file" and isinstance(source, str):
        source = read_url(source, reach)
    if role == "file" and (text := text_in(source)):
        return {"type": "text", "text": f"{text}\n\n"}
    head = head_of(source)
    # An image's column often holds other files too.
    file = source if isinstance(source, Path | bytes) else None
    kind = modality_of_file(head, file).name if role in (IMAGE.name, "file") else role
    if kind == IMAGE.name and has_pages(head):
        name, data = (
            (source.name, _read(source, whole=True))
            if isinstance(source, Path)
            else ("document", source)
        )
        return {"type": "file", "file": {"file_data": data, "filename": name}}
    return {"type": kind, kind: source}


def _read(path: Path, whole: bool) -> bytes:
    shown = repr(str(path)[-300:])
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            raise InputError(f"{shown} is not a regular file, or is a folder that cannot be listed")
        if whole:
            FILE_BYTES.require(status.st_size, f"{shown} has {status.st_size} bytes")
        with path.open("rb") as file:
            return file.read(None if whole else HEAD_BYTES)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{shown} cannot be read: {reason}") from error
