"""A job's rows as a table: CSV, an Excel workbook or Parquet."""

import csv
import importlib.util
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from foveal.batch.changes import set_aside
from foveal.batch.digests import whole_digest
from foveal.batch.lists import parse_json
from foveal.batch.output import Output, Row
from foveal.errors import FovealError, InputError
from foveal.utils.extras import needs_extra

Cells: TypeAlias = dict[str, Any]
Columns: TypeAlias = dict[str, set[type]]  # With the types of their values.

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
EXCEL_ROWS, EXCEL_COLUMNS, EXCEL_CHARACTERS, EXACT_INTEGERS = 1 << 20, 1 << 14, 32_767, 10**15
CUT = " [cut off: the journal has all of it]"
PARQUET_ROWS = 4096
OWN_COLUMNS = (
    *("id", "page", "text", "embedding", "reasoning", "finish_reason"),
    *("omitted_frames", "omitted_audio", "error"),
)


class Table:
    """It is written whole, from the journal that lies beside it."""

    def __init__(self, path: Path, schema: Mapping[str, Any] | None) -> None:
        self.path, self.journal = path, path.with_name(f"{path.name}.jsonl")
        self.draft = path.with_name(f".{path.name}.draft")
        self._write = WRITERS[path.suffix.lower()]
        self._fields = None if schema is None else [*schema.get("properties", ())]
        if self._write is _parquet and not importlib.util.find_spec("pyarrow"):
            raise InputError(needs_extra("a Parquet file", "parquet"))
        if path.is_dir() or (path.exists() and path.stat().st_size and not self.journal.exists()):
            raise InputError(
                f"{path} exists, and has no {self.journal.name} to say how it was made. "
                "Choose another output"
            )

    @staticmethod
    def suits(path: Path) -> bool:
        """A file with a job file beside it holds that job's rows, whatever it is called."""
        return path.suffix.lower() in WRITERS and not Path(f"{path.resolve()}.job.json").exists()

    def require_room(self, rows: int) -> None:
        if self._write is _xlsx and rows >= EXCEL_ROWS:
            raise InputError(
                f"a workbook holds {EXCEL_ROWS - 1} rows, not {rows}; use .csv or .parquet"
            )

    def write(self, rows: Callable[[], Iterable[Row]], output: Output) -> None:
        columns: Columns = {}
        count = 0
        for count, cells in enumerate(map(self._cells, rows()), 1):  # noqa: B007
            for name, value in cells.items():
                is_huge = isinstance(value, int) and abs(value) >= EXACT_INTEGERS
                kind = str if is_huge else type(value)
                columns.setdefault(name, set()).update([] if value is None else [kind])
        self.require_room(count)
        # A column that only some rows have would come wherever its first row put it.
        places = {"id": -2, "page": -1} | {name: n for n, name in enumerate(OWN_COLUMNS[2:], 1)}
        columns = dict(sorted(columns.items(), key=lambda column: places.get(column[0], 0)))
        try:
            self._write(self.draft, columns, map(self._cells, rows()))
            set_aside(self.path, output.job.get("table_digest"))
            self.draft.replace(self.path)
        except OSError as error:
            problem = f"{self.path} cannot be written: {error}"
            raise FovealError(
                f"{problem}. The answers are safe, and the same command tries again"
            ) from error
        finally:
            self.draft.unlink(missing_ok=True)
        output.update_job(table_digest=whole_digest(self.path))

    def _cells(self, row: Row) -> Cells:
        """An answer that is no whole JSON object, or is nested too deeply, stays under `text`."""
        metadata, own = row.get("metadata", {}), {k: row[k] for k in OWN_COLUMNS if k in row}
        fields = dict.fromkeys(self._fields or ())
        with suppress(ValueError):
            if self._fields is not None and isinstance(
                found := parse_json(own.get("text", "")), dict
            ):
                fields |= found
                del own["text"]
        own["error"] = (row.get("error") or {}).get("message")
        if "response" in row:
            own["text"] = json.dumps(row["response"]["body"], ensure_ascii=False)
        given = {
            f"input.{k}" if k in OWN_COLUMNS or k in fields else k: v for k, v in metadata.items()
        }
        return (
            own | given | {f"answer.{k}" if k in OWN_COLUMNS else k: v for k, v in fields.items()}
        )


def _text(value: object) -> str:
    """A list of words reads better without its brackets. A file's name may not be valid Unicode."""
    if isinstance(value, list) and all(isinstance(each, str) and ";" not in each for each in value):
        value = "; ".join(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def _csv(path: Path, columns: Columns, rows: Iterator[Cells]) -> None:
    def cell(value: object) -> str:
        """A spreadsheet would take some texts for formulas, but for a leading apostrophe."""
        text = "" if value is None else _text(value)
        is_formula = not isinstance(value, int | float) and text.lstrip(" ").startswith(
            FORMULA_STARTS
        )
        return "'" * is_formula + text

    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs that mark.
        writer = csv.writer(file)
        writer.writerow(map(cell, columns))
        writer.writerows([cell(cells.get(name)) for name in columns] for cells in rows)


def _xlsx(path: Path, columns: Columns, rows: Iterator[Cells]) -> None:
    import xlsxwriter

    # The sheet is several times the workbook's size, so it waits on that disk and not in TMPDIR.
    with TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        options = {"constant_memory": True, "use_zip64": True, "tmpdir": scratch}
        book = xlsxwriter.Workbook(path, options)
        _fill_sheet(book, columns, rows)
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None  # It wraps an OSError.


def _fill_sheet(book: Any, columns: Columns, rows: Iterator[Cells]) -> None:
    """Where there are more columns than a sheet holds, its last has the rest as JSON."""
    sheet, bold = book.add_worksheet("Results"), book.add_format({"bold": True})
    sheet.freeze_panes(1, 1)
    names = [*columns] if len(columns) <= EXCEL_COLUMNS else [*columns][: EXCEL_COLUMNS - 1]
    further = [*columns][len(names) :]
    for place, name in enumerate(names):
        is_wide = columns[name] & {str, list, dict} and name != "finish_reason"
        sheet.set_column(place, place, 40 if is_wide else 14)
    for place, name in enumerate(names + ["further columns"] * bool(further)):
        _write_cell(sheet, 0, place, name, bold)
    for number, cells in enumerate(rows, 1):
        rest = {name: cells[name] for name in further if name in cells}
        for place, value in enumerate([*map(cells.get, names), rest or None]):
            _write_cell(sheet, number, place, value)


def _write_cell(sheet: Any, row: int, column: int, value: object, *style: object) -> None:
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, int | float) and abs(value) < EXACT_INTEGERS:
        sheet.write_number(row, column, value)
    elif value is not None:
        # Excel counts in UTF-16, where an emoji is two characters.
        if len(units := (text := _text(value)).encode("utf-16-le")) > 2 * EXCEL_CHARACTERS:
            text = units[: 2 * (EXCEL_CHARACTERS - len(CUT))].decode("utf-16-le", "ignore") + CUT
        sheet.write_string(row, column, text, *style)


def _parquet(path: Path, columns: Columns, rows: Iterator[Cells]) -> None:
    """A column of one plain type keeps it. Any other holds text, and a list its JSON."""
    import pyarrow as pa
    import pyarrow.parquet

    def type_of(name: str) -> Any:
        if name == "embedding":
            return pa.list_(pa.float32())
        plain = {
            (bool,): pa.bool_(),
            (int,): pa.int64(),
            (float,): pa.float64(),
            (float, int): pa.float64(),
        }
        return plain.get(tuple(sorted(columns[name], key=str)), pa.string())

    def value(cell: Any, type_: Any) -> Any:
        if cell is None or type_ != pa.string():
            return cell
        return _text(cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False))

    schema = pa.schema([(_text(name), type_of(name)) for name in columns])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := [*islice(rows, PARQUET_ROWS)]:
            arrays = [
                [value(c.get(n), t) for c in batch]
                for n, t in zip(columns, schema.types, strict=True)
            ]
            writer.write_table(pa.table(arrays, schema=schema))


WRITERS = {".csv": _csv, ".xlsx": _xlsx, ".parquet": _parquet}
