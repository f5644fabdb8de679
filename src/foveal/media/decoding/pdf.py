"""The pages of a PDF."""

import mmap
import re
from pathlib import Path

from PIL import Image

from foveal.errors import InputError
from foveal.media.decoding.process import DecoderProcess
from foveal.media.decoding.process_main import Reply
from foveal.media.limits import PAGES, PDF_DPI
from foveal.media.resizing import Size

OBJECT = re.compile(rb"\d\s+obj\b|endobj")

_decoder = DecoderProcess("pdf", "pypdfium2")


def page_sizes(data: bytes) -> list[Size | None]:
    """Returns each page's size in pixels, without drawing it. An unreadable size is None."""
    _require_end(data)
    found, _ = _decoder.ask(data, dpi=PDF_DPI.value)
    PAGES.require(count := found["pages"], f"it has {count} pages")
    sizes: list[Size | None] = [(width, height) for width, height in found["sizes"]]
    return sizes + [None] * (count - len(sizes))


def count_pages(file: Path | bytes) -> int:
    if isinstance(file, bytes):
        _require_end(file)
    else:
        with (
            file.open("rb") as opened,
            mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as mapped,
        ):
            _require_end(mapped)
    return int(_ask(file, dpi=PDF_DPI.value)[0]["pages"])


def draw_page(file: Path | bytes, number: int, dpi: int | None = None) -> Image.Image:
    page, pixels = _ask(file, number=number, dpi=dpi or PDF_DPI.value)
    return Image.frombytes(page["mode"], tuple(page["size"]), pixels)


def _ask(file: Path | bytes, **arguments: int) -> Reply:
    if isinstance(file, bytes):
        return _decoder.ask(file, **arguments)
    return _decoder.ask(b"", path=str(file.absolute()), **arguments)


def _require_end(data: bytes | mmap.mmap) -> None:
    # PDFium would repair a truncated file, and leave blank whatever is missing. A file that is cut
    # only within its last two lines, after the table of its objects, has lost nothing.
    end = max(data.rfind(b"%%EOF"), data.rfind(b"startxref"))
    if end < 0 or OBJECT.search(data, end):
        raise InputError("it is cut off: the PDF does not end in %%EOF")
