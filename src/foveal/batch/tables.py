"""A job's rows as a table: CSV, an Excel workbook or Parquet."""

import csv
import importlib.util
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from foveal.batch.output import Output, Row
from foveal.batch.results import set_aside, whole_digest
from foveal.errors import FovealError, InputError
from foveal.utils.extras import needs_extra

Cells: TypeAlias = dict[str, Any]
Columns: TypeAlias = dict[str, set[type]]  # With the types of their values.

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
EXCEL_ROWS, EXCEL_CHARACTERS, EXACT_INTEGERS = 1 << 20, 32_767, 10**15
CUT = " [cut off: the journal has all of it]"
PARQUET_ROWS = 4096
OWN_COLUMNS = ("id", "page", "text", "embedding", "reasoning", "finish_reason", "error")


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
        """The first release wrote JSONL under any name, and such a job goes on so."""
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
            set_aside(self.path, output.note("table_digest"))
            self.draft.replace(self.path)
        except OSError as error:
            problem = f"{self.path} cannot be written: {error}"
            raise FovealError(
                f"{problem}. The answers are safe, and the same command tries again"
            ) from error
        finally:
            self.draft.unlink(missing_ok=True)
        output.set_note("table_digest", whole_digest(self.path))

    def _cells(self, row: Row) -> Cells:
        """An answer that is no JSON object, as one that was cut off, stays under `text`."""
        metadata, own = row.get("metadata", {}), {k: row[k] for k in OWN_COLUMNS if k in row}
        fields = dict.fromkeys(self._fields or ())
        with suppress(ValueError):
            if self._fields is not None and isinstance(
                found := json.loads(own.get("text", "")), dict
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

    with (
        path.open("wb") as file,
        xlsxwriter.Workbook(file, {"constant_memory": True, "use_zip64": True}) as book,
    ):
        sheet = book.add_worksheet("Results")
        sheet.freeze_panes(1, 1)
        for place, (name, types) in enumerate(columns.items()):
            sheet.set_column(
                place, place, 40 if types & {str, list, dict} and name != "finish_reason" else 14
            )
            sheet.write_string(0, place, _text(name), book.add_format({"bold": True}))
        for number, cells in enumerate(rows, 1):
            for place, value in enumerate(map(cells.get, columns)):
                if isinstance(value, bool):
                    sheet.write_boolean(number, place, value)
                elif isinstance(value, int | float) and abs(value) < EXACT_INTEGERS:
                    sheet.write_number(number, place, value)
                elif value is not None:
                    is_long = len(text := _text(value)) > EXCEL_CHARACTERS
                    text = text[: EXCEL_CHARACTERS - len(CUT)] + CUT if is_long else text
                    # xlsxwriter takes a string in this shape for markup of its own.
                    is_markup = text.startswith("<r>") and text.endswith("</r>")
                    if is_markup:
                        sheet.write_rich_string(number, place, text[:1], text[1:2], text[2:])
                    else:
                        sheet.write_string(number, place, text)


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
