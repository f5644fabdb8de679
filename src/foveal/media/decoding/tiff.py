"""The pages of a TIFF."""

import io
import itertools
import struct
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from foveal.errors import InputError
from foveal.media.decoding.image_file import decoding
from foveal.media.images import as_shown, square_size
from foveal.media.limits import PAGES, Ceiling
from foveal.media.resizing import Size

THUMBNAIL_OR_MASK = 0b101  # Bits of NewSubfileType.
BIG_TIFF = 43


class Frame(NamedTuple):
    number: int
    offset: int  # Of its image file directory.
    size: Size


def page_frames(image: Any, limit: Ceiling = PAGES) -> list[Frame]:
    """The frames that are pages, and not thumbnails or masks. With no such frame, the first."""
    frames, pages = [], []
    for number in itertools.count():
        try:
            image.seek(number)
        except EOFError:
            break
        except (TypeError, SyntaxError, ValueError) as error:
            raise InputError(f"it is cut off or damaged at page {number + 1}: {error}") from error
        limit.require(number + 1, f"it has over {number} pages")
        frames.append(Frame(number, image.tag_v2.offset, square_size(image)))
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & THUMBNAIL_OR_MASK:
            pages.append(frames[-1])
    return pages or frames[:1]


def load_frame(file: Path | bytes, offset: int) -> Image.Image:
    """Pillow finds a frame by parsing all before it, so it is shown this one as the first."""
    with (
        decoding(),
        _OnDisk(io.FileIO(file)) if isinstance(file, Path) else _InMemory(file) as opened,
    ):
        opened.offset = offset
        with Image.open(opened, formats=["TIFF"]) as image:
            return as_shown(image, is_ours=True)


class _Redirected:
    """A file whose header points to the directory at `offset`."""

    offset: int
    tell: Any

    def read(self, size: int | None = -1, /) -> bytes:
        start: int = self.tell()
        data: bytes = super().read(size)  # type: ignore[misc]
        if not start:
            order = "<" if data.startswith(b"II") else ">"
            place, kind = (8, "Q") if BIG_TIFF in data[2:4] else (4, "I")
            self._header = data[:place] + struct.pack(order + kind, self.offset)
        patch = self._header[start : start + len(data)]
        return patch + data[len(patch) :] if patch else data


class _OnDisk(_Redirected, io.BufferedReader):
    pass


class _InMemory(_Redirected, io.BytesIO):
    pass
