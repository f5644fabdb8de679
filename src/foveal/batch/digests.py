"""Short digests that tell whether an item or a model is still the same. Jobs store them."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from PIL import Image

from foveal.media.images import is_array, to_array
from foveal.utils.system import read_at

SAMPLE_BYTES = 4096


def digest(value: object) -> str:
    """The digest of JSON that may also hold paths, bytes, images and arrays."""
    return _hash(json.dumps(value, default=stand_in).encode())


def file_digest(path: Path, samples: int = 2) -> str | None:
    """Hashes a file's size and evenly spaced samples, which can miss an edit."""
    try:
        if not path.is_file():
            return None
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            starts = range(0, size, max(SAMPLE_BYTES, -(-size // samples)))
            pieces = [read_at(file.fileno(), SAMPLE_BYTES, start) for start in starts]
    except (OSError, ValueError):
        return None
    return _hash(b"%d:" % size + b"".join(pieces))


def whole_digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except FileNotFoundError:
        return None


def stand_in(value: object) -> object:
    """What a digest covers in the place of a value that is no JSON."""
    if isinstance(value, os.PathLike):
        return file_digest(Path(value))
    if isinstance(value, bytes | bytearray):
        return _hash(value)
    if isinstance(value, Image.Image):
        try:
            return [value.mode, value.size, value.getpalette(), _hash(value.tobytes())]
        except (OSError, ValueError, SyntaxError):  # The item's row will say why.
            return None
    if is_array(value):
        array = to_array(value)
        return [str(array.dtype), array.shape, _hash(array.tobytes())]
    return dict(value) if isinstance(value, Mapping) else type(value).__name__


def _hash(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
