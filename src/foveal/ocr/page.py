"""One page's answer, in the forms that a document is written in."""

import importlib.util
import re
from collections.abc import Callable
from typing import Any, Protocol

from PIL import Image

from foveal.errors import InputError
from foveal.models.ocr_recipe import OcrRecipe
from foveal.utils.extras import needs_extra

# It keeps a figure's pixels, and returns their URL.
SaveFigure = Callable[[Image.Image], str]
FENCED = re.compile(r"```(?:markdown|md)\n(.*?)(?:\n```)?", re.S)
EMPTY_TABLE = re.compile(r"<otsl>(?:<loc_\d+>)*(?:<caption>|</otsl>)")  # In DocTags.
FIGURE = re.compile("<picture>|<chart>")  # Likewise.
TAGS = """p br hr h1 h2 h3 h4 h5 h6 ul ol li blockquote pre code em strong b i u s sub sup table
    caption thead tbody tr th td figure figcaption img math mrow mi mn mo mtext mspace msub msup
    msubsup mfrac msqrt mroot mover munder munderover mtable mtr mtd"""
ATTRIBUTES = {
    "img": {"src"},
    "ol": {"start"},
    "td": {"colspan", "rowspan"},
    "th": {"colspan", "rowspan"},
}


class Page(Protocol):
    problem: str | None  # Why some of the answer is not in the page, if that is so.

    def markdown(self) -> str: ...

    def html(self) -> str:
        """It may hold anything that the model has written, until it is `sanitized`."""

    def elements(self) -> list[dict[str, Any]]: ...


class MarkdownPage:
    problem: str | None = None

    def __init__(self, text: str) -> None:
        # General models like to put the whole page in a block of code.
        self._text = (fenced[1] if (fenced := FENCED.fullmatch(text.strip())) else text).strip()

    def markdown(self) -> str:
        return self._text

    def html(self) -> str:
        from markdown_it import MarkdownIt

        return str(MarkdownIt().enable("table").disable("image").render(self._text))

    def elements(self) -> list[dict[str, Any]]:
        return [{"label": "markdown", "text": self._text}] if self._text else []


def require_libraries(recipe: OcrRecipe, needs_html: bool) -> None:
    modules = ["docling_core"] * (recipe.output == "doctags") + ["markdown_it", "nh3"] * needs_html
    if not all(map(importlib.util.find_spec, modules)):
        raise InputError(needs_extra("HTML" if needs_html else "this model's DocTags", "ocr"))


def read_page(
    recipe: OcrRecipe, text: str, load: Callable[[], Image.Image | None], save: SaveFigure
) -> Page:
    """`load` gives the page's pixels, and is called only if there is a figure to crop."""
    if recipe.output == "markdown":
        return MarkdownPage(text)
    from foveal.ocr.doctags import DocTagsPage

    return DocTagsPage(text, load() if FIGURE.search(text) else None, save)


def sanitized(html: str) -> str:
    """A page's text is untrusted. This keeps its structure, and nothing that runs or loads."""
    import nh3

    tags = set(TAGS.split())
    return nh3.clean(
        html, tags, attributes=ATTRIBUTES, url_schemes={"data"}, attribute_filter=_local
    )


def _local(tag: str, name: str, value: str) -> str | None:
    is_figure = value.startswith("data:image/") or re.fullmatch(
        r"[\w%.~-]+\.figures/[\w-]+\.png", value
    )
    return value if name != "src" or is_figure else None
