"""Writes each document from a job's rows, a page at a time and in order."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, groupby
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from foveal.batch.digests import digest
from foveal.batch.items import BatchItem
from foveal.batch.output import Output, Row
from foveal.batch.results import set_aside, whole_digest
from foveal.errors import InputError
from foveal.media.documents import PageInFile
from foveal.media.images import load_image
from foveal.models.ocr_recipe import OcrRecipe
from foveal.ocr.formats import Format
from foveal.ocr.page import EMPTY_TABLE, Page, read_page

STATE = ".foveal"  # The folder, among the results, of the journal and of a stamp for each document.
PROBLEMS = {
    "length": "its answer was cut off by --max-tokens or the context, twice",
    "repetition": "the model began to repeat itself, twice",
}


class Documents:
    def __init__(self, folder: Path, recipe: OcrRecipe, format_: Format) -> None:
        self._folder, self._recipe, self._format = folder, recipe, format_
        self.count = 0
        self.problems: list[str] = []  # One for each page that is marked in its file.

    def write(self, items: Iterable[BatchItem], journal: Output) -> Iterator[None]:
        """Yields whenever the next page has no row yet."""
        names: set[str] = set()
        for source, run in groupby(items, _source_of):
            name = str(Path(source).with_suffix(self._format.suffix))
            # a.pdf and a.png may lie side by side, and a file system may ignore case.
            name = source + self._format.suffix if name.lower() in names else name
            names.add(name.lower())
            yield from self._write(source, name, [*run], journal)
            self.count += 1

    def _write(
        self, source: str, name: str, pages: list[BatchItem], journal: Output
    ) -> Iterator[None]:
        path, stamp = self._folder / name, self._folder / STATE / "written" / digest(name)
        try:
            before = json.loads(stamp.read_bytes())
        except (OSError, ValueError):
            before = {"rows": None, "file": None}
        if path.exists() and before["rows"] == _rows_digest(pages, journal):
            self.problems += before["problems"]
            return
        if before["file"] != "unfinished":
            set_aside(path, before["file"])
        for folder in (stamp.parent, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        stamp.write_text(json.dumps({"rows": None, "file": "unfinished"}))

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
                    yield
                page = self._page(item, row, path)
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

    def _page(self, item: BatchItem, row: Row, document: Path) -> Page:
        folder, numbers = document.with_suffix(".figures"), count(1)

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


def _source_of(item: BatchItem) -> str:
    return item.id.rpartition("#page=")[0] if item.page else item.id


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
