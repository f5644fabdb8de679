"""Reads JSONL and CSV as people save them. A bad line is a record too, and spoils no other."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pydantic_core import from_json

from foveal.batch.items import MEDIA_ROLES, Record, Template, is_text_column, role_of
from foveal.errors import InputError
from foveal.utils.json_text import without_half_pairs
from foveal.utils.notices import warn_once
from foveal.utils.text_file import MAX_LINE_CHARACTERS, Line, read_lines

DELIMITERS = ",;\t|"
ONE_ITEM = "a quote makes one item of %a, which could also be rows. If they are, double the quote"
RUN_CHARACTERS = 1 << 16


class ListFile:
    """A job reads a list to count its items, and again to run them. The file may only grow.

    Every reading gives the lines of the first one, or raises.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._runs: list[tuple[int, int]] = []  # The length and the hash of each run of lines.

    def __iter__(self) -> Iterator[Line]:
        lines = read_lines(self.path, strict=False)
        for length, before in self._runs:
            if hash(run := tuple(islice(lines, length))) != before:
                raise InputError(
                    f"{self.path} has changed while it was being read, so the job has stopped. "
                    "The same command resumes it"
                )
            yield from run
        while run := tuple(_first_run(lines)):
            self._runs.append((len(run), hash(run)))
            yield from run


def _first_run(lines: Iterator[Line]) -> Iterator[Line]:
    size = 0
    while size < RUN_CHARACTERS and (line := next(lines, None)):
        size += len(line.text)
        yield line


def read_jsonl(file: ListFile) -> Iterator[Record]:
    is_first = True
    for line in file:
        text, problem = line.text.strip(), line.problem
        if not (text or problem):
            continue
        if is_first and (text == "{" or text.startswith("[")):
            raise InputError(
                f"{file.path}, line {line.number}: this starts a JSON list or an indented object, "
                "but JSONL has one whole object on each line"
            )
        is_first = False
        value: object = text
        try:
            value = text if problem else parse_json(text)
        except ValueError as error:
            problem = f"it is not JSON: {str(error).replace(' line 1 ', ' ')}"
        yield Record(f"line {line.number}", value, len(text), problem)


def parse_json(text: str) -> object:
    """Raises a ValueError for JSON that is nested too deeply to be written again."""
    try:
        return from_json(text, cache_strings=False)
    except ValueError:
        return from_json(without_half_pairs(text.encode()), cache_strings=False)


def read_csv(file: ListFile, template: Template) -> Iterator[Record]:
    # A cell may hold a data URL. The module has one limit for all its readers.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = iter(file)
    delimiter, names = _header(file.path, lines, template)
    for taken, cells in _rows(lines, delimiter, len(names)):
        place, size = f"line {taken[0].number}", sum(len(line.text) for line in taken)
        problem = next((line.problem for line in taken if line.problem), None)
        if isinstance(cells, csv.Error):
            problem = problem or f"a quote is unclosed, or is not doubled within a cell ({cells})"
        elif not problem and (not any(cells) or _trimmed(cells) == names):
            continue  # Files that were joined repeat their header.
        elif not (problem := problem or _misfit(cells, names)):
            yield Record(place, _fields(cells, names), size)
            continue
        if len(taken) > 1:
            place = f"lines {taken[0].number} to {taken[-1].number}"
        yield Record(place, "", size, problem)


def _header(path: Path, lines: Iterator[Line], template: Template) -> tuple[str, list[str]]:
    """Returns the delimiter that finds the most known names, and the columns' names."""

    def is_content(name: str) -> bool:
        return (
            role_of(name) in ("prompt", *MEDIA_ROLES) or is_text_column(name) or template.uses(name)
        )

    delimiters = DELIMITERS
    for line in lines:
        if hint := re.fullmatch(r"sep=([^\s\"]|\t)\n", line.text):  # Excel writes this.
            delimiters = hint[1]
            continue
        if not line.text.strip(f'{DELIMITERS}" \n'):
            continue
        where = f"{path}, line {line.number}"
        if line.problem:
            raise InputError(f"{where}: {line.problem}")
        splits = {d: _trimmed(_cells(iter([line.text]), d, strict=False)) for d in delimiters}
        delimiter = max(
            splits, key=lambda d: sum(bool(role_of(n)) or is_content(n) for n in splits[d])
        )
        names = splits[delimiter]
        if not any(map(is_content, names)):
            raise InputError(
                f"{where}: the first row must be a header with a column named prompt, text, image, "
                f"file or video, but is {line.text.strip()[:200]!r}"
            )
        if len(set(named := [name for name in names if name])) < len(named):
            twice = next(name for place, name in enumerate(named) if name in named[:place])
            raise InputError(f"{where}: two columns are named {twice!r}; number them")
        return delimiter, names
    return delimiters[0], []


def _rows(
    lines: Iterator[Line], delimiter: str, width: int
) -> Iterator[tuple[list[Line], list[str] | csv.Error]]:
    """An unclosed quote swallows the lines after it, so those are read again."""
    again: deque[Line] = deque()

    def feed(taken: list[Line]) -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line.text

    def is_whole_row(line: Line) -> bool:
        return len(_trimmed(_split(line, delimiter))) <= width <= line.text.count(delimiter) + 1

    while True:
        taken: list[Line] = []
        cells: list[str] | csv.Error
        try:
            cells = _cells(feed(taken), delimiter, strict=True)
        except csv.Error as error:
            cells = error
        if not taken:
            return
        is_broken = isinstance(cells, csv.Error)
        may_be_rows = len(taken) > 1 and is_whole_row(taken[0]) and is_whole_row(taken[-1])
        # Spreadsheets quote the cells of a TSV, but most programs write a quote as it is. A tab is
        # hardly ever part of a text, so a line with the header's tabs is a row.
        if delimiter == "\t" and (may_be_rows or (is_broken and is_whole_row(taken[0]))):
            cells = _split(taken[0], delimiter)
        elif not is_broken:
            if may_be_rows:
                warn_once(ONE_ITEM, f"lines {taken[0].number} to {taken[-1].number}")
            yield taken, cells
            continue
        again.extendleft(reversed(taken[1:]))
        yield taken[:1], cells


def _split(line: Line, delimiter: str) -> list[str]:
    return [cell.strip() for cell in line.text.split(delimiter)]


def _cells(lines: Iterator[str], delimiter: str, strict: bool) -> list[str]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return [cell.strip() for cell in next(reader, [])]


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((place + 1 for place, cell in enumerate(cells) if cell), default=0)]


def _fields(cells: list[str], names: list[str]) -> dict[str, str]:
    """A first column with no name is the index that pandas writes."""
    pairs = enumerate(zip(names, cells, strict=False), 1)
    return {name or f"column {n}": cell for n, (name, cell) in pairs if name or (cell and n > 1)}


def _misfit(cells: list[str], names: list[str]) -> str | None:
    if len(cells) < len(names):
        return f"it has {len(cells)} cell(s), and the header has {len(names)}"
    if any(cells[len(names) :]):
        return (
            f"it has more cells than the header's {len(names)}; quote a cell that has a delimiter"
        )
    return None
