"""Splits a PDF or a TIFF into pages, which are decoded on demand. Any other image is one page."""

import io
import itertools
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from foveal.errors import InputError
from foveal.media.decoding import pdf
from foveal.media.decoding.image_file import FILE_TYPES, Opened, decoding, open_image
from foveal.media.images import as_shown, load_image, square_size
from foveal.media.kinds import is_pdf
from foveal.media.limits import PAGES, PDF_DPI, SEPARATE_PAGES, Ceiling
from foveal.media.resizing import Size

THUMBNAIL_OR_MASK = 0b101  # Bits of NewSubfileType.
BIG_TIFF = 43
PASSWORD_VARIABLE = "FOVEAL_PDF_PASSWORD"  # For a user's own files, and never for a request's.


@dataclass(frozen=True)
class Page:
    load: Callable[[], Image.Image]  # It returns the page upright and in RGB.
    size: Size | None = None  # This is from the header, so its sides may be swapped.
    drawn_from: pdf.Pdf | None = None
    omitted_frames: int = 0  # The further frames of an animation.


@dataclass(frozen=True, kw_only=True)
class PageInFile(Page):
    """One page, to be read by itself. It holds nothing of a file that it knows by its path."""

    file: Path | bytes
    index: int  # Among a PDF's pages, or among all of a TIFF's frames.


def pages_of(data: bytes) -> Sequence[Page]:
    """The pages of a file that goes into one prompt."""
    if not is_pdf(data):
        with open_image(data) as image:
            is_tiff = image.format == "TIFF"
            return _tiff_pages(image, data, PAGES) if is_tiff else [first_frame(image, data)]
    return split_pages(data, data, limit=PAGES)


def first_frame(image: Opened, file: Path | bytes) -> Page:
    """The page that an image file shows first. `image` is that file, opened."""
    size, omitted = square_size(image), _count_frames(image) - 1
    return Page(partial(load_image, file), size, omitted_frames=omitted)


def split_pages(
    file: Path | bytes,
    head: bytes,
    dpi: int | None = None,
    limit: Ceiling = SEPARATE_PAGES,
    password: str | None = None,
) -> list[PageInFile]:
    """The pages of a PDF or a TIFF that begins with `head`. It may be longer than a prompt's."""
    if not is_pdf(head):
        with open_image(file) as image:
            return _tiff_pages(image, file, limit)
    document, dpi = pdf.Pdf(file, password), dpi or PDF_DPI.value
    with decoding():
        sizes = pdf.page_sizes(document, dpi, limit)
    return [
        PageInFile(partial(pdf.draw_page, document, n, dpi), size, document, file=file, index=n)
        for n, size in enumerate(sizes)
    ]


def page_ranges(text: str, first: int = 1) -> list[range]:
    """Reads pages as a print dialog does: 3-7, or 1,4,10-."""
    ranges = [*map(_range, text.replace(" ", "").replace("\u2013", "-").split(","))]
    if not all(each and each.start >= first for each in ranges):
        raise InputError(
            f"pages must be like 3-7 or 1,4,10-, counted from {first}, not {text[:80]!r}"
        )
    return ranges


def _range(text: str) -> range:
    if not (found := re.fullmatch(r"(\d{1,9})(-(\d{1,9})?)?", text)):
        return range(0)
    first, dash, last = found.groups()
    return range(int(first), int(last or (1 << 30 if dash else first)) + 1)


def header_size(source: object) -> Size | None:
    """Returns an image's size without decoding it. EXIF rotation may yet swap the sides."""
    if isinstance(source, FILE_TYPES):
        with open_image(source) as image:
            return square_size(image)
    if isinstance(source, Image.Image):
        return square_size(source)
    return source.size if isinstance(source, Page) else None


def load_first_frame(source: object) -> tuple[Image.Image, int]:
    """Returns the first image, and the number of further pages or frames in its file."""
    if isinstance(source, Page):
        return source.load(), source.omitted_frames
    if isinstance(source, FILE_TYPES):
        with open_image(source) as image:
            count = _count_frames(image)
            return as_shown(image, is_ours=True), count - 1
    return load_image(source), _count_frames(source) - 1 if isinstance(source, Image.Image) else 0


def _count_frames(image: Any) -> int:
    try:
        if image.format != "TIFF":  # A JPEG's further frames are previews and gain maps.
            return 1 if image.format == "MPO" else int(getattr(image, "n_frames", 1))
        if not image.is_animated:
            return 1
        place = image.tell()
        try:
            return len(_tiff_pages(image, b"", PAGES))  # None of them is loaded.
        finally:
            image.seek(place)
    except Exception:  # A later frame is damaged or over the limit, but the first is usable.
        return 2


def _tiff_pages(image: Any, file: Path | bytes, limit: Ceiling) -> list[PageInFile]:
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
        load = partial(_load_tiff_page, file, image.tag_v2.offset)
        frames.append(PageInFile(load, square_size(image), file=file, index=number))
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & THUMBNAIL_OR_MASK:
            pages.append(frames[-1])
    return pages or frames[:1]


def _load_tiff_page(file: Path | bytes, offset: int) -> Image.Image:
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
