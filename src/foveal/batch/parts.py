"""Turns an item's media into the parts of a chat message. This runs on a pool's thread."""

import stat
from pathlib import Path
from typing import Any

from foveal.errors import InputError
from foveal.media.kinds import HEAD_BYTES, has_pages, is_video
from foveal.media.limits import FILE_BYTES
from foveal.media.urls import Reach, read_url
from foveal.utils.text_file import read_lines

TEXT_SUFFIXES = (".txt", ".md", ".rst")


def media_part(role: str, source: Any, reach: Reach) -> dict[str, Any]:
    """An image or a video stays a path or a URL, for the engine to read when it has room."""
    if role == "file" and isinstance(source, str):
        source = read_url(source, reach)
    name, head = "document", source[:HEAD_BYTES] if isinstance(source, bytes) else b""
    if isinstance(source, Path):
        name, (head, source) = source.name, _opened(source)
    if role == "video" or is_video(head):
        return {"type": "video", "video": source}
    if has_pages(head):
        return {"type": "file", "file": {"file_data": source, "filename": name}}
    return {"type": "image", "image": source}


def text_in(source: object) -> str | None:
    """The content of a file that is named as text, for a model that embeds."""
    if not (isinstance(source, Path) and source.suffix.lower() in TEXT_SUFFIXES):
        return None
    _opened(source)
    FILE_BYTES.require(size := source.stat().st_size, f"it has {size} bytes")
    return "".join(line.text for line in read_lines(source)).strip()


def _opened(path: Path) -> tuple[bytes, Path | bytes]:
    """Returns the file's first bytes, and its path or, for a document, all its bytes."""
    shown = repr(str(path)[-300:])
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            raise InputError(f"{shown} is not a regular file, or is a folder that cannot be listed")
        with path.open("rb") as file:
            if not has_pages(head := file.read(HEAD_BYTES)):
                return head, path
            FILE_BYTES.require(status.st_size, f"{shown} has {status.st_size} bytes")
            return head, head + file.read()
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{shown} cannot be read: {reason}") from error
