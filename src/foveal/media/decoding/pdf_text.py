"""A PDF page's text layer, as words with boxes. This runs in the decoder process."""

import ctypes
import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

GRID = 10_000  # Boxes are found on a page of this size, and then given as fractions of it.
MAX_CHARACTERS = 200_000
COVERING = 0.8  # An image with this share of the page is a scan of it.
LINE_END_HYPHEN = 2  # PDFium's code for it. No line break follows.
WORD_GAP = 0.15  # In heights of a line. PDFium misses spaces that a file makes only by moving on.


class Word(NamedTuple):
    text: str  # One that goes on in the next line ends in a hyphen.
    box: tuple[float, float, float, float]  # Left, top, right and bottom, on the page as drawn.
    turns: int  # The quarter turns, counterclockwise, that would set it upright.
    font: int  # Fonts are numbered as they appear. One may be garbled, and another sound.
    starts_line: bool
    is_drawn: bool  # False for what an OCR program has hidden behind a scan.


def read_words(page: Any, pdfium: Any) -> list[Word]:
    text, words = page.get_textpage(), []
    if text.count_chars() > MAX_CHARACTERS:
        return []
    covered, converter = _under_a_scan(page, pdfium), _converter(page, pdfium)
    fonts: dict[int | None, int] = {}
    for letters, boxes, starts_line in _runs(text, pdfium):
        lefts, bottoms, rights, tops = zip(*boxes, strict=True)
        (x0, y0), (x1, y1) = converter(min(lefts), max(tops)), converter(max(rights), min(bottoms))
        angles = Counter(
            round(pdfium.FPDFText_GetCharAngle(text, i) / math.pi * 2) for i in letters
        )
        run = pdfium.FPDFText_GetTextObject(text, next(iter(letters)))
        # PDFium gives a character beyond 16 bits as two halves.
        units = "".join(letters.values()).encode("utf-16-le", "surrogatepass")
        words.append(
            Word(
                units.decode("utf-16-le", "replace"),
                (min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)),
                (angles.most_common(1)[0][0] + page.get_rotation() // 90) % 4,
                fonts.setdefault(_address(pdfium.FPDFTextObj_GetFont(run)), len(fonts)),
                starts_line,
                bool(run) and _has_ink(run, pdfium) and _address(run) not in covered,
            )
        )
    return words


def _runs(text: Any, pdfium: Any) -> Iterator[tuple[dict[int, str], list[Any], bool]]:
    """Each word's characters by their indexes, their boxes, and whether a line starts with it."""
    letters: dict[int, str] = {}
    boxes: list[Any] = []
    starts_line = True
    for index in range(text.count_chars()):
        code = pdfium.FPDFText_GetUnicode(text, index)
        is_known = code <= sys.maxunicode and pdfium.FPDFText_HasUnicodeMapError(text, index) != 1
        ends_line = code in (10, 13) or pdfium.FPDFText_IsHyphen(text, index) == 1
        letter = "-" if code == LINE_END_HYPHEN and ends_line else chr(min(code, sys.maxunicode))
        if letters and not letter.isspace() and _stands_apart(text, index):
            yield letters, boxes, starts_line
            letters, boxes, starts_line = {}, [], False
        if not letter.isspace():
            letters[index] = letter if is_known else "\ufffd"
            boxes.append(text.get_charbox(index))
        if letters and (letter.isspace() or ends_line):
            yield letters, boxes, starts_line
            letters, boxes, starts_line = {}, [], False
        starts_line |= ends_line
    if letters:
        yield letters, boxes, starts_line


def _stands_apart(text: Any, index: int) -> bool:
    """Whether a space's width lies between a character and the one on its left."""
    before, own = (text.get_charbox(each, loose=True) for each in (index - 1, index))
    return bool(own[0] - before[2] > WORD_GAP * max(box[3] - box[1] for box in (before, own)))


def _has_ink(run: Any, pdfium: Any) -> bool:
    mode, colour = pdfium.FPDFTextObj_GetTextRenderMode(run), [ctypes.c_uint(1) for _ in "RGBA"]
    if mode == pdfium.FPDF_TEXTRENDERMODE_FILL:
        pdfium.FPDFPageObj_GetFillColor(run, *colour)
    unseen = pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP
    return mode not in unseen and colour[3].value > 0


def _converter(page: Any, pdfium: Any) -> Any:
    """From the PDF's coordinates to fractions of the page as it is drawn."""
    x, y = ctypes.c_int(), ctypes.c_int()

    def convert(*point: float) -> tuple[float, float]:
        pdfium.FPDF_PageToDevice(page, 0, 0, GRID, GRID, 0, *point, x, y)
        return x.value / GRID, y.value / GRID

    return convert


def _under_a_scan(page: Any, pdfium: Any) -> set[int | None]:
    """The addresses of the runs of text that an image of the whole page is drawn over."""
    runs, covered = [], set()
    for each in page.get_objects([pdfium.FPDF_PAGEOBJ_TEXT, pdfium.FPDF_PAGEOBJ_IMAGE]):
        if each.type == pdfium.FPDF_PAGEOBJ_TEXT:
            runs.append(_address(each.raw))
            continue
        left, bottom, right, top = each.get_bounds()
        if (right - left) * (top - bottom) > COVERING * math.prod(page.get_size()):
            covered.update(runs)
    return covered


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
