"""Splits a PDF or a TIFF into pages, which are decoded on demand. Any other image is one page."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import ExifTags, Image

from foveal.errors import InputError
from foveal.media.decoding.image_file import FILE_TYPES, decoding, open_image
from foveal.media.images import as_shown, load_image, square_size
from foveal.media.kinds import is_pdf
from foveal.media.limits import PAGES, SEPARATE_PAGES, Ceiling
from foveal.media.resizing import Size

THUMBNAIL_OR_MASK = 0b101  # Bits of a TIFF's NewSubfileType.


@dataclass(frozen=True)
class Page:
    load: Callable[[], Image.Image]  # It returns the page upright and in RGB.
    size: Size | None = None  # This is from the header, so its sides may be swapped.


def pages_of(data: bytes) -> list[Page]:
    if is_pdf(data):
        from foveal.media.decoding.pdf import draw_page, page_sizes

        return [Page(partial(draw_page, data, n), size) for n, size in enumerate(page_sizes(data))]
    with open_image(data) as image:
        if image.format != "TIFF":
            return [Page(partial(load_image, data), square_size(image))]
        return [Page(partial(_tiff_page, data, n), size) for n, size in _tiff_pages(image).items()]


@dataclass(frozen=True)
class PageInFile:
    """One page, to be read by itself. It holds nothing of a file that it knows by its path."""

    file: Path | bytes
    index: int  # Among a PDF's pages, or among all of a TIFF's frames.
    is_pdf: bool
    dpi: int | None = None

    def load(self) -> Image.Image:
        if not self.is_pdf:
            return _tiff_page(self.file, self.index)
        from foveal.media.decoding.pdf import draw_page

        return draw_page(self.file, self.index, self.dpi)


def split_pages(file: Path | bytes, head: bytes, dpi: int | None = None) -> Iterator[PageInFile]:
    """The pages of a PDF or a TIFF that begins with `head`. It may be longer than a prompt's."""
    if is_pdf(head):
        from foveal.media.decoding.pdf import count_pages

        with decoding():
            indices: Iterable[int] = range(count := count_pages(file))
        SEPARATE_PAGES.require(count, f"it has {count} pages")
    else:
        with open_image(file) as image:
            indices = _tiff_pages(image, SEPARATE_PAGES)
    return (PageInFile(file, index, is_pdf(head), dpi) for index in indices)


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
        return source.load(), 0
    if isinstance(source, FILE_TYPES):
        with open_image(source) as image:
            count = _count_frames(image)
            return as_shown(image, is_ours=True), count - 1
    return load_image(source), _count_frames(source) - 1 if isinstance(source, Image.Image) else 0


def _count_frames(image: Image.Image) -> int:
    place = image.tell()
    try:
        if image.format != "TIFF":  # A JPEG's further frames are previews and gain maps.
            return 1 if image.format == "MPO" else int(getattr(image, "n_frames", 1))
        if not getattr(image, "is_animated", False):
            return 1
        try:
            return len(_tiff_pages(image))
        finally:
            image.seek(place)
    except Exception:  # A later frame is damaged or over the limit, but the first is usable.
        return 2


def _tiff_pages(image: Image.Image, limit: Ceiling = PAGES) -> dict[int, Size | None]:
    """Maps the number of each TIFF frame that is a page, not a thumbnail or mask, to its size."""
    pages: dict[int, Size | None] = {}
    for number in itertools.count():
        try:
            image.seek(number)
        except EOFError:
            break
        except (TypeError, SyntaxError, ValueError) as error:
            raise InputError(f"it is cut off or damaged at page {number + 1}: {error}") from error
        limit.require(number + 1, f"it has over {number} pages")
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & THUMBNAIL_OR_MASK:
            pages[number] = square_size(image)
    return pages or {0: None}


def _tiff_page(data: Path | bytes, number: int) -> Image.Image:
    with open_image(data) as image:
        image.seek(number)
        return as_shown(image, is_ours=True)
