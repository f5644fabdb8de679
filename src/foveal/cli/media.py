"""Images, documents and videos that are named on the command line."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.errors import InputError

if TYPE_CHECKING:
    from PIL import Image


def read_image(source: str) -> "Image.Image":
    """Reads an image from a path or a URL."""
    from foveal.media.images import load_image

    with _named(source):
        return load_image(_read(source))


def read_part(source: str) -> dict[str, Any]:
    """Reads a file as a part of a message. Only its first page or frame is checked."""
    from foveal.media.documents import pages_of
    from foveal.media.kinds import is_video
    from foveal.media.videos import load_video

    with _named(source):
        if is_video(data := _read(source)):
            load_video(data)
            return {"type": "video", "video": data}
        pages_of(data)[0].load()
        return {"type": "file", "file": {"file_data": data, "filename": source}}


def _read(source: str) -> bytes:
    from foveal.media.urls import Reach, is_url, read_url

    if is_url(source):
        return read_url(source, Reach(os.sep))
    try:
        return Path(os.path.expanduser(source)).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"it cannot be read: {getattr(error, 'strerror', error)}") from error


@contextmanager
def _named(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source[:200]}: {error}") from error
