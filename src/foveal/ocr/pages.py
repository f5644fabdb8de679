"""One document's pages, in order and as they finish, for `read_document` and for the server."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from foveal.batch.parts import head_of
from foveal.errors import InputError
from foveal.media.documents import Page, page_ranges, split_pages
from foveal.media.kinds import has_pages
from foveal.ocr import markup
from foveal.ocr.drawing import figures_of, page_of, upright, with_layer
from foveal.ocr.elements import Element
from foveal.ocr.model import Model
from foveal.ocr.options import CPU_PAGES, DocumentOptions
from foveal.ocr.reading import read_page
from foveal.ocr.tables import carry_over
from foveal.serving.tasks import Tasks
from foveal.utils import checks

# A page that is being read holds its pixels, so all documents together have only so many open.
_open_pages = threading.Semaphore(4 * CPU_PAGES)


@dataclass
class DocumentPage:
    number: int  # From 1.
    elements: list[Element] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # What is doubtful. A good page has none.
    figures: dict[str, Image.Image] = field(default_factory=dict)  # By their names in the text.
    size: tuple[int, int] | None = None  # In pixels, upright. None if it cannot be drawn.

    @property
    def markdown(self) -> str:
        return markup.markdown(self.elements)

    @property
    def html(self) -> str:
        return markup.html(self.elements)

    def with_urls(self, urls: dict[str, str]) -> "DocumentPage":
        """The page with other addresses for its figures. One that has none is left out."""
        elements = [replace(each, figure=urls.get(each.figure, "")) for each in self.elements]
        return replace(self, elements=elements)


class Document:
    def __init__(
        self,
        source: Any,
        chosen: str | Sequence[int] | None,
        first: int,
        options: DocumentOptions,
        model: Model,
    ) -> None:
        """`chosen` counts the pages from `first`. A file that cannot be opened raises here."""
        self._model, self._own_dpi = model, None if options.dpi else model.recipe.dpi
        self.dpi = options.dpi or model.recipe.dpi
        self._pages: Sequence[Page] = [page_of(source)]
        if isinstance(source, Path | bytes) and has_pages(head := head_of(source)):
            self._pages = split_pages(source, head, self.dpi, password=options.password)
        self.count = len(self._pages)
        with checks.about("pages"):
            self.indexes = _indexes(chosen, first, self.count)

    def read(self, tasks: Tasks) -> Iterator[DocumentPage]:
        """The first page is read alone, so that it comes soon."""
        left, running = deque(self.indexes), deque[Future[DocumentPage]]()
        window, before = 1, DocumentPage(0)
        while left or running:
            while left and len(running) < window:
                running.append(tasks.submit(partial(self._read, left.popleft())))
            page = running.popleft().result()
            carry_over(before.elements if page.number == before.number + 1 else (), page.elements)
            window, before = min(tasks.client.max_running, CPU_PAGES) + 2, page
            yield page

    def _read(self, index: int) -> DocumentPage:
        with _open_pages:
            try:
                drawing = with_layer(page := self._pages[index], page.load(), self._own_dpi)
            except InputError as error:
                if self.count == 1:
                    raise
                return DocumentPage(index + 1, problems=[str(error)])
            reading = read_page(self._model, drawing)
            image = upright(drawing.image, reading.turns)
            read = DocumentPage(index + 1, reading.elements, reading.problems, size=image.size)
            for number, (element, figure) in enumerate(figures_of(read.elements, lambda: image)):
                element.figure = f"img-{index}-{number}.png"
                read.figures[element.figure] = figure
            return read


def _indexes(chosen: str | Sequence[int] | None, first: int, count: int) -> list[int]:
    numbers = range(first, first + count)
    if chosen is None or isinstance(chosen, str):
        ranges = page_ranges(f"{first}-" if chosen is None else chosen, first)
        wanted = [number for number in numbers if any(number in each for each in ranges)]
    else:
        listed = checks.items("pages", chosen)
        wanted = sorted({checks.integer("a page", n, first, numbers[-1]) for n in listed})
    if not wanted:
        raise InputError(f"it has {count} page(s), and so none of {str(chosen)[:80]}")
    return [number - first for number in wanted]
