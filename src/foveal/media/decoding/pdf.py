"""The pages of a PDF."""

import re

from PIL import Image

from foveal.errors import InputError
from foveal.media.decoding.process import DecoderProcess
from foveal.media.limits import PAGES, PDF_DPI
from foveal.media.resizing import Size

OBJECT = re.compile(rb"\d\s+obj\b|endobj")

_decoder = DecoderProcess("pdf", "pypdfium2")


def page_sizes(data: bytes) -> list[Size | None]:
    """Returns each page's size in pixels, without drawing it. An unreadable size is None."""
    # PDFium would repair a truncated file, and leave blank whatever is missing. A file that is cut
    # only within its last two lines, after the table of its objects, has lost nothing.
    end = max(data.rfind(b"%%EOF"), data.rfind(b"startxref"))
    if end < 0 or OBJECT.search(data, end):
        raise InputError("it is cut off: the PDF does not end in %%EOF")
    found, _ = _decoder.ask(data, dpi=PDF_DPI.value)
    PAGES.require(count := found["pages"], f"it has {count} pages")
    sizes: list[Size | None] = [(width, height) for width, height in found["sizes"]]
    return sizes + [None] * (count - len(sizes))


def draw_page(data: bytes, number: int) -> Image.Image:
    page, pixels = _decoder.ask(data, number=number, dpi=PDF_DPI.value)
    return Image.frombytes(page["mode"], tuple(page["size"]), pixels)
