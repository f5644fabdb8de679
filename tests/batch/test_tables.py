"""A schema's answers as columns, sheets, types and shading, in each format."""

import csv
import json
from datetime import UTC, date, datetime

import openpyxl
import pyarrow.parquet
import pytest
from pydantic import BaseModel

from foveal import run_batch
from foveal.batch import table_formats
from foveal.batch.output import Output, Paths
from foveal.batch.tables import Table
from foveal.errors import InputError

FORMATS = ["xlsx", "csv", "parquet"]


class Shop(BaseModel):
    name: str
    city: str | None


class Tax(BaseModel):
    rate: float


class Line(BaseModel):
    id: str
    price: float
    taxes: list[Tax] = []


class Receipt(BaseModel):
    shop: Shop | None
    day: date | None
    paid: datetime | None = None
    lines: list[Line]
    total: float
    guests: int | None = None


RECEIPT = {
    "shop": {"name": "=1+1", "city": "Leeds"},
    "day": "2024-02-29",
    "paid": "2024-02-29T23:30:00-02:00",
    "lines": [{"id": "007", "price": 1.5}, {"id": "@b", "price": 2, "taxes": [{"rate": 0.2}]}],
    "total": 3,
}
SURE = {
    "shop": {"name": 0.9, "city": 0.3},
    "day": 0.5,
    "paid": 0.99,
    "lines": [{"id": 0.8, "price": 0.95}, {"id": 0.7, "price": 0.1, "taxes": [{"rate": 0.85}]}],
    "total": 1.0,
}


def answered(answer, confidence=None, **more):
    return {
        "text": json.dumps(answer),
        **({"confidence": confidence} if confidence else {}),
        **more,
    }


@pytest.fixture
def tabulate(tmp_path):
    """Writes a table, and returns its sheets by name, each as a list of rows."""

    def tabulate(kind, *rows, schema=None):
        table = Table(tmp_path / f"t.{kind}", schema or Receipt.model_json_schema())
        with Output(Paths.of(table.journal)) as output:
            output.begin("model", {})
            if not output.answers:
                output.append({"id": "0", "digest": ""})
            table.write(lambda: [{"id": str(n), **row} for n, row in enumerate(rows)], output)
        if kind == "xlsx":
            sheets = {page.title: [*page.values] for page in openpyxl.load_workbook(table.path)}
            return {k: [dict(zip(v[0], r, strict=True)) for r in v[1:]] for k, v in sheets.items()}
        files = tmp_path.glob(f"t.*{kind}")
        return {file.stem[2:] or "Results": read(file) for file in files}

    def read(file):
        if file.suffix == ".parquet":
            return pyarrow.parquet.read_table(file).to_pylist()
        with file.open(encoding="utf-8-sig", newline="") as lines:
            return [*csv.DictReader(lines)]

    return tabulate


def shaded(path):
    return {
        (page.title, cell.row - 1, page.cell(1, cell.column).value)
        for page in openpyxl.load_workbook(path)
        for row in page.rows
        for cell in row
        if cell.fill.patternType
    }


@pytest.mark.parametrize("kind", FORMATS)
def test_objects_become_columns_and_their_lists_sheets(tabulate, kind):
    def has(row, **cells):
        def written(value):
            text = "" if value is None else str(value)
            return "'" * text.startswith(("=", "@")) + text if kind == "csv" else value

        return all(row[k.replace("_", ".")] == written(value) for k, value in cells.items())

    sheets = tabulate(kind, {"error": {"message": "no"}}, answered(RECEIPT, SURE))
    failed, row = sheets.pop("Results")
    assert [*row] == [
        *("id", "shop", "shop.name", "shop.city", "day", "paid", "lines", "total", "guests"),
        *("error", "confidence", "doubtful", "confidence.shop.name", "confidence.shop.city"),
        *("confidence.day", "confidence.paid", "confidence.lines", "confidence.total"),
    ]
    assert has(failed, error="no", shop_name=None, confidence=None)
    assert has(row, shop_name="=1+1", total=3, confidence_shop_city=0.3, confidence_lines=0.1)
    assert has(row, confidence=0.85, doubtful="shop.city; day; lines")
    # Programs that were written for the last release read these two.
    assert [json.loads(row[name]) for name in ("shop", "lines")] == [
        RECEIPT["shop"],
        RECEIPT["lines"],
    ]
    first, second = sheets.pop("lines")
    assert has(first, id="1", position=1, answer_id="007", price=1.5, doubtful=None)
    assert has(second, id="1", position=2, answer_id="@b", confidence_price=0.1, doubtful="price")
    [tax] = sheets.pop("lines.taxes")
    assert has(tax, id="1", lines_position=2, position=1, rate=0.2) and not sheets


def test_a_workbook_shades_doubtful_cells_and_types_dates(tabulate, tmp_path):
    [row] = tabulate("xlsx", answered(RECEIPT, SURE))["Results"]
    assert (row["day"], row["paid"]) == (datetime(2024, 2, 29), datetime(2024, 3, 1, 1, 30))
    assert shaded(tmp_path / "t.xlsx") == {
        *(("Results", 1, name) for name in ("shop.city", "day", "lines", "doubtful")),
        *(("lines", 2, name) for name in ("price", "doubtful")),
    }
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    hidden = [letter for letter, each in book.active.column_dimensions.items() if each.hidden]
    assert [book.active[f"{letter}1"].value for letter in hidden] == ["shop", "lines"]
    assert "f" not in {cell.data_type for page in book for row in page.rows for cell in row}


def test_parquet_has_the_schema_s_types_whatever_the_rows_hold(tabulate, tmp_path):
    [row] = tabulate("parquet", answered(RECEIPT))["Results"]
    assert (row["day"], row["paid"]) == (date(2024, 2, 29), datetime(2024, 3, 1, 1, 30, tzinfo=UTC))
    full = pyarrow.parquet.read_schema(tmp_path / "t.parquet")
    assert [str(full.field(name).type) for name in ("total", "guests")] == ["double", "int64"]
    assert tabulate("parquet", answered({"day": None}))["lines"] == []
    assert pyarrow.parquet.read_schema(tmp_path / "t.parquet") == full


def test_a_date_that_a_format_cannot_hold_stays_text(tabulate):
    days = ["2024-01-02", "2023-02-29", "0305-12-09"]
    rows = [answered({"day": day}, metadata={"given": day}) for day in days]
    book, parquet = (tabulate(kind, *rows)["Results"] for kind in ("xlsx", "parquet"))
    assert [row["day"] for row in book] == [datetime(2024, 1, 2), *days[1:]]
    assert [row["day"] for row in parquet] == [row["given"] for row in book] == days


def test_where_most_short_values_are_doubtful_all_are(tabulate):
    schema = {"properties": {name: {} for name in "abc"}}
    sure, prose = (
        {"a": 0.1, "b": 0.2, "c": 0.99},
        "There are many ways to say this, all of them right.",
    )
    answers = {"a": "x", "b": "y", "c": 3}, {"a": prose, "b": ["some", "tags"], "c": 3}
    rows = tabulate("csv", *(answered(each, sure) for each in answers), schema=schema)["Results"]
    assert [(row["confidence"], row["doubtful"]) for row in rows] == [
        ("0.2", "a; b; c"),
        ("0.99", "a; b"),
    ]


def test_a_doubtful_null_shades_the_cells_that_it_leaves_empty(tabulate, tmp_path):
    tabulate(
        "xlsx",
        answered({"shop": None, "total": 1, "guests": 2}, {"shop": 0.5, "total": 1, "guests": 1}),
    )
    assert {name for *_, name in shaded(tmp_path / "t.xlsx")} == {
        "shop.name",
        "shop.city",
        "doubtful",
    }


def test_an_answer_that_is_no_object_has_confidences_too(tabulate):
    [row] = tabulate("xlsx", answered("cat", 0.4), schema={"enum": ["cat", "dog"]})["Results"]
    assert (row["text"], row["confidence.text"], row["doubtful"]) == ('"cat"', 0.4, "text")
    schema = {"items": {"anyOf": [{"properties": {"a": {}}}, {"type": "string"}]}}
    sheets = tabulate("xlsx", answered([{"a": 1}, "b"], [{"a": 0.9}, 0.8]), schema=schema)
    assert sheets["Results"][0]["text"] == '[{"a": 1}, "b"]'
    assert [(row["a"], row["value"]) for row in sheets["items"]] == [(1, None), (None, "b")]


@pytest.mark.parametrize("kind", FORMATS)
def test_no_name_takes_another_s_column_or_sheet(tabulate, kind):
    listed = {"items": {"properties": {"embedding": {}}}}
    lists = ["../" + "x" * 40, "../" + "X" * 41, "history", "results", "[?]", ""]
    schema = {"properties": {"a": {"properties": {"b": {}}}, **dict.fromkeys(lists, listed)}}
    answer = {"a": {"b": "inner"}, "a.b": "outer", "confidence": "high"}
    answer |= {name: [{"embedding": f"in {name}"}] for name in lists}
    row = answered(answer, {"a": {"b": 0.75}}, metadata={"doubtful": "mine"})
    sheets = tabulate(kind, row, schema=schema)
    [row] = sheets.pop("Results")
    names = "a.b", "a.b_2", "confidence", "confidence_2", "doubtful"
    assert [str(row[name]) for name in names] == ["outer", "inner", "high", "0.75", "mine"]
    assert {rows[0]["embedding"] for rows in sheets.values()} == {f"in {name}" for name in lists}


def test_a_schema_that_refers_to_itself_or_unfolds_without_end_loses_nothing(tabulate):
    node = {"properties": {"n": {}, "parts": {"items": {"$ref": "#"}}}}
    answer = {"n": 1, "parts": [{"n": 2, "parts": []}]}
    [[row]] = tabulate("csv", answered(answer), schema=node).values()
    assert json.loads(row["parts"]) == answer["parts"]
    levels = {
        str(n): {"properties": {k: {"$ref": f"#/$defs/{n + 1}"} for k in "abcd"}} for n in range(40)
    }
    schema = {"$defs": levels, "$ref": "#/$defs/0"}
    [row] = tabulate("csv", answered({"d": {"d": 1}}), schema=schema)["Results"]
    assert row["d"] == '{"d": 1}' and len(row) < 3000


def test_an_edited_answer_need_not_fit_its_confidences(tabulate):
    sheets = tabulate("xlsx", answered(RECEIPT, {"shop": [1], "day": "?", "lines": [{"id": 0.9}]}))
    assert [row["confidence.answer.id"] for row in sheets["lines"]] == [0.9, None]


def test_a_list_that_fills_a_sheet_goes_on_in_another(tabulate, monkeypatch):
    monkeypatch.setattr(table_formats, "EXCEL_ROWS", 3)
    sheets = tabulate("xlsx", answered({"lines": [{"price": n} for n in range(5)]}))
    prices = [[row["price"] for row in sheets[name]] for name in ("lines", "lines 2", "lines 3")]
    assert prices == [[0, 1], [2, 3], [4]]


def test_a_list_s_file_overwrites_nothing_of_the_user_s(tabulate, tmp_path):
    (file := tmp_path / "t.lines.csv").write_text("mine")
    with pytest.raises(InputError, match=r"t\.lines\.csv exists"):
        tabulate("csv", answered(RECEIPT))
    file.unlink()
    tabulate("csv", answered(RECEIPT))
    file.write_text("edited")
    for _ in range(2):
        assert len(tabulate("csv", answered(RECEIPT))["lines"]) == 2
    assert [each.read_text() for each in tmp_path.glob("*edited*")] == ["edited"]


def test_a_list_s_file_is_no_item_of_the_folder_that_it_lies_in(text_folder, tmp_path):
    (tmp_path / "a.png").write_bytes(b"")
    asked = {"json_schema": Receipt, "max_tokens": 1, "output": tmp_path / "t.csv"}
    assert [len([*run_batch(text_folder, tmp_path, **asked)]) for _ in range(2)] == [1, 0]
    assert (tmp_path / "t.lines.csv").exists()
