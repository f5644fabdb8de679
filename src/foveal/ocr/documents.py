"""Writes each document from a job's rows, a page at a time, under a name that lasts."""

import html
import json
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from PIL import Image

from foveal.batch.changes import fitting_path, set_aside
from foveal.batch.digests import digest, whole_digest
from foveal.batch.items import BatchItem
from foveal.batch.output import Output, Row
from foveal.errors import InputError
from foveal.media.documents import PageInFile
from foveal.media.images import load_image
from foveal.models.ocr_recipe import OcrRecipe
from foveal.ocr.page import EMPTY_TABLE, Page, read_page, sanitized

STATE = ".foveal"  # The folder, among the results, of the journal, the names and the stamps.
PROBLEMS = {
    "length": "its answer was cut off by --max-tokens or the context, twice",
    "repetition": "the model began to repeat itself, twice",
}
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
    """A document's text is valid after every page, with its `ending`."""

    suffix: str
    opening: Callable[[str], str]  # From the source's name.
    page: Callable[[int, Page, str | None], str]  # From its number, its content and any problem.
    between: str
    ending: Callable[[bool], str]  # From whether it is finished.


def _markdown(number: int, page: Page, problem: str | None) -> str:
    warning = problem and f"> **Page {number} is incomplete:** `{problem.replace('`', ' ')}`"
    return "\n\n".join(filter(None, (f"<!-- page {number} -->", warning, page.markdown()))) + "\n"


def _html(number: int, page: Page, problem: str | None) -> str:
    warning = (
        f"<p><strong>Page {number} is incomplete:</strong> {html.escape(problem)}</p>"
        if problem
        else ""
    )
    return f'<section id="page-{number}">{warning}{sanitized(page.html())}</section>\n'


def _json(number: int, page: Page, problem: str | None) -> str:
    return json.dumps(
        {"page": number, "problem": problem, "elements": page.elements()}, ensure_ascii=False
    )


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


class Documents:
    """Is told of each document as the job reaches it, and of each row. None waits for another."""

    def __init__(self, folder: Path, recipe: OcrRecipe, format_: Format) -> None:
        self._folder, self._recipe, self._format = folder, recipe, format_
        self.count = 0
        self.problems: list[str] = []  # One for each page that is marked in its file.
        self.failures: list[str] = []  # One for each document that cannot be written.
        self._names: Names | None = None
        self._writing: dict[str, Iterator[bool]] = {}  # By source.

    def add(self, pages: list[BatchItem], journal: Output) -> None:
        source = _source_of(pages[0].id, pages[0].page)
        self._writing[source] = self._write(source, pages, journal)
        self._advance(source)

    def note(self, row: Row) -> None:
        self._advance(_source_of(row["id"], row.get("page")))

    def close(self) -> None:
        self._writing.clear()

    def _advance(self, source: str) -> None:
        try:
            if source not in self._writing or next(self._writing[source], False):
                return
            self.count += 1
        except OSError as error:
            self.failures.append(f"{source}: {error}")
        del self._writing[source]

    def _stem(self, source: str, journal: Output) -> str:
        """The path of its results from the folder, less their endings."""
        if self._names is None:
            # Sources that were read before names were stored get the names that they had then.
            def has_whole_name(source: str) -> bool:
                return any(self._stamp(source + each.suffix).exists() for each in FORMATS.values())

            names = Names(self._folder / STATE / "names.jsonl")
            earlier = (_source_of(row["id"], row.get("page")) for row in journal.rows())
            for each in sorted(sorted(names.unnamed(earlier)), key=has_whole_name):
                names.stem(each)
            self._names = names
        return self._names.stem(source)

    def _stamp(self, name: str) -> Path:
        """This file says from which rows a result was made, and what it then held."""
        return self._folder / STATE / "written" / digest(name)

    def _write(self, source: str, items: list[BatchItem], journal: Output) -> Iterator[bool]:
        """Yields whenever the next page has no row yet."""
        pages = [item for item in items if item.page] or items
        # Names go in the inputs' order, and not in the order in which rows come.
        within, stem = os.path.split(self._stem(source, journal))
        while not journal.get(pages[0].id):
            yield True
        (folder := self._folder / within).mkdir(parents=True, exist_ok=True)
        path = fitting_path(folder, stem, self._format.suffix)
        stamp = self._stamp(os.path.join(within, path.name))
        try:
            before = json.loads(stamp.read_bytes())
        except (OSError, ValueError):
            before = {"rows": None, "file": None}
        if path.exists() and before["rows"] == _rows_digest(pages, journal):
            self.problems += before["problems"]
            return
        if path.exists() and before["file"] and pages[0].problem:
            return  # A file that can no longer be split keeps the pages that were read of it.
        if before["file"] != "unfinished":
            set_aside(path, before["file"])
        stamp.parent.mkdir(exist_ok=True)
        stamp.write_text(json.dumps({"rows": None, "file": "unfinished"}))

        figures = fitting_path(folder, stem, ".figures")
        form, problems = self._format, []
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:

            def append(text: str, is_last: bool = False) -> None:
                file.write(text)
                end = file.tell()
                file.write(form.ending(is_last))
                file.truncate()
                file.seek(end)

            append(form.opening(source))
            for item in pages:
                while not (row := journal.row(item.id)):
                    yield True
                page = self._page(item, row, figures)
                if problem := _problem(row) or page.problem:
                    problems.append(f"{item.place}: {problem}")
                    self.problems.append(problems[-1])
                text = form.page(item.page or 1, page, problem)
                append(form.between * (item is not pages[0]) + text, item is pages[-1])
        after = {
            "rows": _rows_digest(pages, journal),
            "file": whole_digest(path),
            "problems": problems,
        }
        stamp.write_text(json.dumps(after))

    def _page(self, item: BatchItem, row: Row, folder: Path) -> Page:
        numbers = count(1)

        def load() -> Image.Image | None:
            source = item.media[0][1]
            with suppress(InputError):  # The file may have gone since it was read.
                return source.load() if isinstance(source, PageInFile) else load_image(source)
            return None

        def save(figure: Image.Image) -> str:
            folder.mkdir(exist_ok=True)
            figure.save(path := folder / f"page-{item.page or 1}-{next(numbers)}.png")
            return quote(f"{folder.name}/{path.name}", errors="surrogateescape")

        return read_page(self._recipe, row.get("text", ""), load, save)


class Names:
    """Maps sources to stems, for all runs and formats. The file gains a line for each."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stems: dict[str, str] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, TypeError):  # A run may have stopped within a line.
                source, stem = json.loads(line)
                self._stems[source] = stem
        self._taken = set(map(_folded, self._stems.values()))

    def unnamed(self, sources: Iterable[str]) -> set[str]:
        return {source for source in sources if source not in self._stems}

    def stem(self, source: str) -> str:
        """Of a.pdf and a.png, the first to come gets `a`, and the second its whole name."""
        if source not in self._stems:
            short = source.removesuffix(Path(source).suffix)
            stems = chain([short, source], (f"{source}-{n}" for n in count(2)))
            stem = next(stem for stem in stems if _folded(stem) not in self._taken)
            with self._path.open("a") as file:
                file.write("\n" + json.dumps([source, stem]))
            self._stems[source] = stem
            self._taken.add(_folded(stem))
        return self._stems[source]


def _folded(stem: str) -> str:
    """A file system may ignore case, and how an accent is encoded."""
    return unicodedata.normalize("NFC", stem).lower()


def _source_of(id_: str, page: int | None) -> str:
    return id_.rpartition("#page=")[0] if page else id_


def _problem(row: Row) -> str | None:
    if error := row.get("error"):
        return " ".join(error["message"].partition(": ")[2].split())
    has_no_cells = EMPTY_TABLE.search(row["text"])
    return PROBLEMS.get(
        row["finish_reason"], "a table's cells were not read" if has_no_cells else None
    )


def _rows_digest(pages: list[BatchItem], journal: Output) -> str:
    rows = (journal.row(item.id) or {} for item in pages)
    return digest([digest([row.get(key) for key in ("id", "text", "error")]) for row in rows])
