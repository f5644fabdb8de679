"""Writes sheets as CSV, as an Excel workbook or as Parquet."""

import csv
import json
from collections.abc import Iterable, Iterator
from datetime import date, datetime
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from foveal.batch.sheets import EXACT_INTEGERS, KEYS, Column, Key, Record, Sheet

Sheets: TypeAlias = list[tuple[Sheet, Iterator[Record]]]

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
EXCEL_ROWS, EXCEL_COLUMNS, EXCEL_CHARACTERS = 1 << 20, 1 << 14, 32_767
EXCEL_EPOCH = 1900  # It has no day before this year, and counts that year's wrongly.
DATE_FORMATS: dict[type, str] = {date: "yyyy-mm-dd", datetime: 'yyyy-mm-dd hh:mm:ss "UTC"'}
SHADE = "#FFE699"
CUT = " [cut off: the journal has all of it]"
PARQUET_ROWS = 4096


def _text(value: object) -> str:
    """A list of words reads better without its brackets. A file's name may not be valid Unicode."""
    if isinstance(value, list) and all(isinstance(each, str) and ";" not in each for each in value):
        value = "; ".join(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def _csv(path: Path, sheets: Sheets) -> None:
    def cell(value: object) -> str:
        """A spreadsheet would take some texts for formulas, but for a leading apostrophe."""
        text = "" if value is None else _text(value)
        is_formula = not isinstance(value, int | float) and text.lstrip(" ").startswith(
            FORMULA_STARTS
        )
        return "'" * is_formula + text

    [(sheet, records)] = sheets
    headings = sheet.headings()
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs that mark.
        writer = csv.writer(file)
        writer.writerow(map(cell, headings.values()))
        writer.writerows([cell(record.cells.get(key)) for key in headings] for record in records)


def _xlsx(path: Path, sheets: Sheets) -> None:
    import xlsxwriter

    # A sheet is several times the workbook's size, so it waits on that disk and not in TMPDIR.
    with TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        options = {"constant_memory": True, "use_zip64": True, "remove_timezone": True}
        book = xlsxwriter.Workbook(path, options | {"tmpdir": scratch})
        filler = _Filler(book)
        for sheet, records in sheets:
            filler.add(sheet.name, sheet, islice(records, EXCEL_ROWS - 1))
            for number, first in enumerate(records, 2):  # The elements of lists may need more.
                more = chain([first], islice(records, EXCEL_ROWS - 2))
                filler.add(f"{sheet.name} {number}", sheet, more)
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None  # It wraps an OSError.


class _Filler:
    def __init__(self, book: Any) -> None:
        self._book, self._bold = book, book.add_format({"bold": True})
        self._styles = {(None, False): None} | {
            (kind, is_shaded): book.add_format(
                ({"num_format": DATE_FORMATS[kind]} if kind else {})
                | ({"bg_color": SHADE} if is_shaded else {})
            )
            for kind in (None, *DATE_FORMATS)
            for is_shaded in (False, True)
        }

    def add(self, name: str, sheet: Sheet, records: Iterable[Record]) -> None:
        """Where there are more columns than a worksheet holds, its last has the rest as JSON."""
        page, headings = self._book.add_worksheet(name), sheet.headings()
        page.freeze_panes(1, 1)
        keys = [*headings][: EXCEL_COLUMNS - (len(headings) > EXCEL_COLUMNS)]
        further, columns = [*headings][len(keys) :], [sheet.columns[key] for key in keys]
        for place, (key, column) in enumerate(zip(keys, columns, strict=True)):
            # Programs can still read an object's JSON, while people see only its parts.
            is_hidden = column.spread is not None and column.kinds <= {column.spread}
            page.set_column(
                place, place, _width(headings[key], column), None, {"hidden": is_hidden}
            )
            _write_cell(page, 0, place, headings[key], self._bold)
        if further:
            _write_cell(page, 0, len(keys), "further columns", self._bold)
        for number, record in enumerate(records, 1):
            cells = record.cells
            for place, (key, column) in enumerate(zip(keys, columns, strict=True)):
                typed, is_shaded = column.typed(cells.get(key)), key in record.shaded
                if isinstance(typed, date) and typed.year > EXCEL_EPOCH:
                    page.write_datetime(number, place, typed, self._styles[type(typed), is_shaded])
                else:
                    _write_cell(page, number, place, cells.get(key), self._styles[None, is_shaded])
            if rest := {headings[key]: cells[key] for key in further if key in cells}:
                _write_cell(page, number, len(keys), rest, None)


def _width(heading: str, column: Column) -> int:
    is_wide = column.kinds & {str, list, dict} and heading != "finish_reason"
    return 40 if is_wide else min(40, max(24 if datetime in column.kinds else 14, len(heading) + 2))


def _write_cell(page: Any, row: int, column: int, value: object, style: object) -> None:
    if value is None:
        if style:
            page.write_blank(row, column, None, style)
    elif isinstance(value, bool):
        page.write_boolean(row, column, value, style)
    elif isinstance(value, int | float) and abs(value) < EXACT_INTEGERS:
        page.write_number(row, column, value, style)
    else:
        # Excel counts in UTF-16, where an emoji is two characters.
        if len(units := (text := _text(value)).encode("utf-16-le")) > 2 * EXCEL_CHARACTERS:
            text = units[: 2 * (EXCEL_CHARACTERS - len(CUT))].decode("utf-16-le", "ignore") + CUT
        page.write_string(row, column, text, style)


def _parquet(path: Path, sheets: Sheets) -> None:
    """A column of one plain type keeps it. Any other holds text, and a list its JSON."""
    import pyarrow as pa
    import pyarrow.parquet

    plain = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
    plain |= {date: pa.date32(), datetime: pa.timestamp("us", "UTC")}

    def type_of(key: Key, column: Column) -> Any:
        if key == KEYS["embedding"]:
            return pa.list_(pa.float32())
        kinds = column.kinds | ({column.declared} if column.declared else set())
        kinds = {float} if kinds == {float, int} else kinds
        return plain.get(kinds.pop(), pa.string()) if len(kinds) == 1 else pa.string()

    def values(cells: list[Any], column: Column, type_: Any) -> list[Any]:
        if type_ != pa.string():
            return [*map(column.typed, cells)]
        texts = (
            c if isinstance(c, str | None) else json.dumps(c, ensure_ascii=False) for c in cells
        )
        return [text and _text(text) for text in texts]

    [(sheet, records)] = sheets
    headings, columns = sheet.headings(), sheet.columns
    schema = pa.schema([(_text(name), type_of(k, columns[k])) for k, name in headings.items()])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := [record.cells for record in islice(records, PARQUET_ROWS)]:
            arrays = [
                values([cells.get(key) for cells in batch], columns[key], type_)
                for key, type_ in zip(headings, schema.types, strict=True)
            ]
            writer.write_table(pa.table(arrays, schema=schema))


WRITERS = {".csv": _csv, ".xlsx": _xlsx, ".parquet": _parquet}
