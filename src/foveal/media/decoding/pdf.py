"""The pages of a PDF."""

import mmap
import re
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from foveal.errors import InputError
from foveal.media.decoding.pdf_text import Word
from foveal.media.decoding.process import DecoderPool
from foveal.media.decoding.process_main import Reply
from foveal.media.limits import Ceiling
from foveal.media.resizing import Size

OBJECT = re.compile(rb"\d\s+obj\b|endobj")

_decoders = DecoderPool("pdf", "pypdfium2")


@dataclass(frozen=True, eq=False)
class Pdf:
    """One reading of a file. A decoder keeps it open from one page to the next."""

    file: Path | bytes
    password: str | None = field(default=None, repr=False)


def page_sizes(pdf: Pdf, dpi: int, limit: Ceiling) -> list[Size | None]:
    """Returns each page's size in pixels, without drawing it. An unknown size is None."""
    if isinstance(pdf.file, bytes):
        _require_end(pdf.file)
    else:
        with (
            pdf.file.open("rb") as opened,
            mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        ):
            _require_end(mapped)
    found, _ = _ask(pdf, dpi=dpi)
    if found.get("is_locked"):
        error = InputError("its password is wrong" if pdf.password else "it needs a password")
        error.param = "password"
        raise error
    limit.require(count := found["pages"], f"it has {count} pages")
    sizes: list[Size | None] = [(width, height) for width, height in found["sizes"]]
    return sizes + [None] * (count - len(sizes))


def draw_page(pdf: Pdf, number: int, dpi: int) -> Image.Image:
    page, pixels = _ask(pdf, number=number, dpi=dpi)
    return Image.frombytes(page["mode"], tuple(page["size"]), pixels)


def read_words(pdf: Pdf, number: int) -> list[Word]:
    """The page's text layer, in the file's order."""
    return [Word(*fields) for fields in _ask(pdf, number=number)[0]["words"]]


def _ask(pdf: Pdf, **arguments: int) -> Reply:
    file = pdf.file
    data, path = (file, None) if isinstance(file, bytes) else (b"", str(file.absolute()))
    with _decoders.process_for(pdf) as process:
        return process.ask(data, pdf, path=path, password=pdf.password, **arguments)


def _require_end(data: bytes | mmap.mmap) -> None:
    # PDFium would repair a truncated file, and leave blank whatever is missing. A file that is cut
    # only within its last two lines, after the table of its objects, has lost nothing.
    end = max(data.rfind(b"%%EOF"), data.rfind(b"startxref"))
    if end < 0 or OBJECT.search(data, end):
        raise InputError("it is cut off: the PDF does not end in %%EOF")
