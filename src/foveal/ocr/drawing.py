"""A page's pixels, its text layer, and its figures."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from PIL import Image

from foveal.errors import InputError
from foveal.media.decoding import pdf
from foveal.media.decoding.pdf_text import Word
from foveal.media.documents import Page, PageInFile
from foveal.media.images import load_image
from foveal.ocr.elements import FIGURES, Element

LEAST_SIDE = 1600  # A PDF may declare a page of any size, and so a tiny one is drawn larger.


class Drawing(NamedTuple):
    image: Image.Image
    words: Sequence[Word] = ()


def page_of(source: object) -> Page:
    """A picture is a page too."""
    return source if isinstance(source, Page) else Page(partial(load_image, source))


def with_layer(page: Page, image: Image.Image, dpi: int | None) -> Drawing:
    """`image` is the page as it loads. `dpi` is its resolution, unless a user has chosen that."""
    if not (isinstance(page, PageInFile) and page.drawn_from):
        return Drawing(image)
    if dpi and max(image.size) < LEAST_SIDE:
        image = pdf.draw_page(page.drawn_from, page.index, dpi * LEAST_SIDE // max(image.size) + 1)
    with suppress(InputError):  # The page can be read without its layer.
        return Drawing(image, pdf.read_words(page.drawn_from, page.index))
    return Drawing(image)


def upright(image: Image.Image, turns: int) -> Image.Image:
    return image.rotate(90 * turns, expand=True) if turns else image


def figures_of(
    elements: Sequence[Element], load: Callable[[], Image.Image]
) -> Iterator[tuple[Element, Image.Image]]:
    """`load` gives the upright page, and is called only if there is a figure to crop."""
    load = cache(load)
    for element in elements:
        if element.label in FIGURES and element.box:
            image = load().crop(element.box.pixels(load().size))
            if image.width and image.height:
                yield element, image
