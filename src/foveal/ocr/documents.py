"""Writes a document's pages, from a job's rows, as Markdown, HTML or JSON."""

import html
import json
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from foveal.batch.changes import fitting_path
from foveal.batch.items import BatchItem
from foveal.batch.output import Row
from foveal.batch.results import problem_of
from foveal.errors import InputError
from foveal.ocr import markup
from foveal.ocr.drawing import figures_of, page_of, upright
from foveal.ocr.elements import Element
from foveal.ocr.tables import carry_over

UNFINISHED = "This document is not finished. The same command resumes it."
HEAD = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src 'self' file: data:; style-src 'unsafe-inline'">
<title>{}</title>
<style>
body {{ max-width: 48rem; margin: 2rem auto; padding: 0 1rem; font: 1rem/1.5 system-ui; }}
section + section {{ border-top: 1px solid #ccc; }}
table {{ border-collapse: collapse; }}
th, td {{ padding: 0.25rem 0.5rem; border: 1px solid #ccc; }}
img {{ max-width: 100%; }}
</style>
"""


class Format(NamedTuple):
    suffix: str
    opening: Callable[[str], str]  # From the source's name.
    page: Callable[[int, list[Element], str | None], str]  # With its number, and any problem.
    between: str
    ending: Callable[[bool], str]  # From whether it is finished.


def _markdown(number: int, elements: list[Element], problem: str | None) -> str:
    warning = problem and f"> **Page {number} is incomplete:** `{problem.replace('`', ' ')}`"
    blocks = f"<!-- page {number} -->", warning, markup.markdown(elements)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _html(number: int, elements: list[Element], problem: str | None) -> str:
    warning = (
        f"<p><strong>Page {number} is incomplete:</strong> {html.escape(problem)}</p>"
        if problem
        else ""
    )
    return f'<section id="page-{number}">{warning}{markup.html(elements)}</section>\n'


def _json(number: int, elements: list[Element], problem: str | None) -> str:
    page = {"page": number, "problem": problem, "elements": [e.to_json() for e in elements]}
    return json.dumps(page, ensure_ascii=False)


FORMATS = {
    "markdown": Format(
        ".md", lambda _: "", _markdown, "\n", lambda ends: "" if ends else f"\n> **{UNFINISHED}**\n"
    ),
    "html": Format(
        ".html",
        lambda name: HEAD.format(html.escape(name)),
        _html,
        "",
        lambda ends: "" if ends else f"<p><strong>{UNFINISHED}</strong></p>\n",
    ),
    "json": Format(
        ".json",
        lambda name: f'{{"source": {json.dumps(name)}, "pages": [\n',
        _json,
        ",\n",
        lambda ends: f'\n], "is_finished": {json.dumps(ends)}}}\n',
    ),
}


class DocumentWriter:
    def __init__(self, format_: Format, source: str, stem: Path) -> None:
        self._format, self._source = format_, source
        self._figures = fitting_path(stem.parent, stem.name, ".figures")
        self._before: dict[int, list[Element]] = {}  # The last page that was written.
        self.problems: list[str] = []

    def opening(self) -> str:
        return self._format.opening(self._source)

    def part(self, item: BatchItem, row: Row) -> str:
        number, elements = item.page or 1, [*map(Element.from_json, row.get("elements", ()))]
        carry_over(self._before.get(number - 1, ()), elements)
        self._save_figures(item, elements, row.get("turns", 0))
        if problem := problem_of(row) or "; ".join(row["problems"]) or None:
            self.problems.append(f"{item.place}: {problem}")
        between, self._before = self._format.between * bool(self._before), {number: elements}
        return between + self._format.page(number, elements, problem)

    def ending(self, is_finished: bool) -> str:
        return self._format.ending(is_finished)

    def _save_figures(self, item: BatchItem, elements: list[Element], turns: int) -> None:
        figures = figures_of(elements, lambda: upright(page_of(item.media[0][1]).load(), turns))
        with suppress(InputError):  # The file may have gone since it was read.
            for number, (element, image) in zip(count(1), figures):
                self._figures.mkdir(exist_ok=True)
                image.save(path := self._figures / f"page-{item.page or 1}-{number}.png")
                element.figure = quote(f"{path.parent.name}/{path.name}", errors="surrogateescape")
