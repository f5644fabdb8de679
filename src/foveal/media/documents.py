"""Splits a PDF or a TIFF into pages, which are decoded on demand. Any other image is one page."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from foveal.media.decoding import pdf
from foveal.media.decoding.image_file import FILE_TYPES, decoding, open_image
from foveal.media.decoding.tiff import load_frame, page_frames
from foveal.media.images import as_shown, load_image, square_size
from foveal.media.kinds import is_pdf
from foveal.media.limits import SEPARATE_PAGES
from foveal.media.resizing import Size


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


def pages_of(data: bytes) -> list[Page]:
    if is_pdf(data):
        sizes = enumerate(pdf.page_sizes(document := pdf.Pdf(data)))
        return [Page(partial(pdf.draw_page, document, n), size, document) for n, size in sizes]
    with open_image(data) as image:
        if image.format == "TIFF":
            return [Page(partial(load_frame, data, f.offset), f.size) for f in page_frames(image)]
        return [first_frame(image, data)]


def first_frame(image: Image.Image, file: Path | bytes) -> Page:
    """The page that an image file shows first. `image` is that file, opened."""
    size, omitted = square_size(image), _count_frames(image) - 1
    return Page(partial(load_image, file), size, omitted_frames=omitted)


def split_pages(file: Path | bytes, head: bytes, dpi: int | None = None) -> list[PageInFile]:
    """The pages of a PDF or a TIFF that begins with `head`. It may be longer than a prompt's."""
    page = partial(PageInFile, file=file)
    if is_pdf(head):
        with decoding():
            count = pdf.count_pages(document := pdf.Pdf(file))
        SEPARATE_PAGES.require(count, f"it has {count} pages")
        draw = partial(pdf.draw_page, document, dpi=dpi)
        return [page(partial(draw, n), drawn_from=document, index=n) for n in range(count)]
    with open_image(file) as image:
        frames = page_frames(image, SEPARATE_PAGES)
    return [page(partial(load_frame, file, f.offset), f.size, index=f.number) for f in frames]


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


def _count_frames(image: Image.Image) -> int:
    place = image.tell()
    try:
        if image.format != "TIFF":  # A JPEG's further frames are previews and gain maps.
            return 1 if image.format == "MPO" else int(getattr(image, "n_frames", 1))
        if not getattr(image, "is_animated", False):
            return 1
        try:
            return len(page_frames(image))
        finally:
            image.seek(place)
    except Exception:  # A later frame is damaged or over the limit, but the first is usable.
        return 2
