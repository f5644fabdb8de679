"""Lays a job's rows out in sheets: one for the items, and one for each list of objects."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from statistics import median_high
from typing import Any, NamedTuple, TypeAlias

from foveal.batch.confidence import lowest
from foveal.batch.lists import parse_json
from foveal.batch.output import Row
from foveal.batch.shapes import Shape, shape_of

Steps: TypeAlias = tuple[str, ...]

EXACT_INTEGERS = 10**15
MAX_SHEETS = 32  # Further lists stay JSON.
NAME_CHARACTERS = 24  # A sheet's name may have 31, with the numbers that keep it apart.
SHORT_TEXT = 40  # A longer text has many right wordings, so a low confidence says little.
OWN_COLUMNS = (
    *("id", "page", "text", "embedding", "reasoning", "finish_reason"),
    *("omitted_frames", "omitted_audio", "error"),
)
# The groups of columns, from left to right. From OWN on, each of our own columns is a group.
IDS, METADATA, FIELDS, OWN = range(4)
REVIEW = OWN + len(OWN_COLUMNS)
CONFIDENCES = REVIEW + 1


class Key(NamedTuple):
    """A column. Its heading is its path with dots, unless another column has that already."""

    group: int
    path: Steps


KEYS = {name: Key(OWN + n, (name,)) for n, name in enumerate(OWN_COLUMNS)}
KEYS |= {name: Key(IDS, (name,)) for name in ("id", "page")}
PLAIN = Shape()
OVERALL, DOUBTFUL = Key(REVIEW, ("confidence",)), Key(REVIEW, ("doubtful",))


@dataclass
class Column:
    declared: type | None = None  # The type that the schema gives it.
    spread: type | None = None  # Its values of this type have columns or a sheet of their own.
    kinds: set[type] = field(default_factory=set)  # The types of its values.

    def typed(self, value: Any) -> Any:
        """A day that does not exist, such as 30 February, stays text."""
        if isinstance(value, str) and self.declared in (date, datetime):
            with suppress(ValueError, OverflowError):
                if self.declared is date:
                    return date.fromisoformat(value)
                if (moment := datetime.fromisoformat(value.upper())).tzinfo:
                    return moment.astimezone(UTC)
        return value

    def note(self, value: Any) -> None:
        is_huge = isinstance(value, int) and abs(value) >= EXACT_INTEGERS
        if value is not None:
            self.kinds.add(str if is_huge else type(self.typed(value)))


@dataclass(eq=False)
class Sheet:
    name: str
    positions: list[Key]  # The columns that number a row within its list, and within outer lists.
    columns: defaultdict[Key, Column] = field(default_factory=lambda: defaultdict(Column))

    def key_of(self, path: Steps) -> Key:
        """A field gives way to the sheet's own columns. An element that is no object is `value`."""
        name, *rest = path or ["value"]
        is_taken = name in (("id", "position") if self.positions else OWN_COLUMNS)
        return Key(FIELDS, (f"answer.{name}" if is_taken else name, *rest))

    def headings(self) -> dict[Key, str]:
        """They are in order. Where names clash, the user's outermost column keeps its own."""
        names: dict[Key, str] = {}
        taken: set[str] = set()
        for key in sorted(self.columns, key=lambda key: (key.group >= REVIEW, len(key.path))):
            names[key] = _unused(".".join(key.path), taken.__contains__)
            taken.add(names[key])
        places = {key.path: place for place, key in enumerate(self.columns) if key.group < REVIEW}

        def order(key: Key) -> tuple[int, int]:
            return key.group, places[key.path[1:]] if key.group == CONFIDENCES else 0

        return {key: names[key] for key in sorted(self.columns, key=order)}


@dataclass
class Record:
    """One row of one sheet."""

    sheet: Sheet
    cells: dict[Key, Any]
    confidences: dict[Key, float] = field(default_factory=dict)
    shaded: set[Key] = field(default_factory=set)


class Layout:
    def __init__(self, schema: Mapping[str, Any] | None, min_confidence: float) -> None:
        self.sheets = [main := Sheet("Results", [])]
        self._min_confidence = min_confidence
        self._lists: dict[Shape, Sheet] = {}  # By the shape of their elements.
        self._shape = None if schema is None else shape_of(schema)
        if self._shape:
            self._declare(main, (), self._shape)

    def survey(self, rows: Iterable[Row]) -> int:
        """Finds the columns that the schema does not list, and all types. Returns the count."""
        count = 0
        for count, records in enumerate(map(self.records, rows), 1):  # noqa: B007
            for record in records:
                for key, value in record.cells.items():
                    record.sheet.columns[key].note(value)
        return count

    def records(self, row: Row) -> list[Record]:
        """An answer that is no whole JSON object, or is nested too deeply, stays under `text`."""
        own = {name: row[name] for name in OWN_COLUMNS if name in row}
        own["error"] = (row.get("error") or {}).get("message")
        if "response" in row:
            own["text"] = json.dumps(row["response"]["body"], ensure_ascii=False)
        records = [main := Record(self.sheets[0], {KEYS[k]: value for k, value in own.items()})]
        fields = {*self._shape.properties} if self._shape else set()
        if self._shape:
            answer = None
            with suppress(ValueError):
                answer = parse_json(row.get("text", ""))
            if isinstance(answer, dict):
                fields.update(answer)
                del main.cells[KEYS["text"]]
            self._fill(records, main, (), self._shape, answer, row.get("confidence"))
        for name, value in row.get("metadata", {}).items():
            is_taken = name in OWN_COLUMNS or name in fields
            main.cells[Key(METADATA, (f"input.{name}" if is_taken else name,))] = value
        self._review(records)
        return records

    def _declare(self, sheet: Sheet, path: Steps, shape: Shape) -> None:
        """Makes the columns and sheets that the schema lists, which no row need have."""
        column = Column(shape.kind, dict if shape.properties else None)
        if path:
            sheet.columns[sheet.key_of(path)] = column
        for name, inner in shape.properties.items():
            self._declare(sheet, (*path, name), inner)
        if shape.items and shape.items.properties and len(self.sheets) < MAX_SHEETS:
            column.spread = list
            outer = [Key(IDS, (sheet.name, "position"))] if sheet.positions else []
            positions = [*sheet.positions[:-1], *outer, Key(IDS, ("position",))]
            name = self._sheet_name([sheet.name] * len(outer) + [*(path or ["items"])])
            self.sheets.append(own := Sheet(name, positions))
            own.columns |= {KEYS["id"]: Column()} | {key: Column(int) for key in positions}
            self._lists[shape.items] = own
            self._declare(own, (), shape.items)

    def _sheet_name(self, path: list[str]) -> str:
        """It must do as a part of a file's name too. Excel keeps "History" for itself."""
        taken = {"history", *(sheet.name.casefold() for sheet in self.sheets)}
        name = re.sub(r"[^\w.-]|[^\0-\uffff]", "_", ".".join(path))[:NAME_CHARACTERS] or "_"
        return _unused(name, lambda name: name.casefold() in taken)

    def _fill(
        self,
        records: list[Record],
        record: Record,
        path: Steps,
        shape: Shape,
        value: Any,
        confidence: Any,
    ) -> None:
        """Puts a value into its cell, and what it holds into further cells and records."""
        is_whole_answer = not path and record is records[0]
        is_object = isinstance(value, dict) and bool(shape.properties or is_whole_answer)
        key = KEYS["text"] if is_whole_answer else record.sheet.key_of(path)
        if path or not (is_object or is_whole_answer):  # Those are the record itself.
            record.cells[key] = value
        if is_object or (value is None and path and shape.properties):
            for name in shape.properties | (found := value or {}):
                # The doubt about a null or an empty object shows in the cells that it leaves empty.
                own = _part(confidence, name) if found else confidence
                inner = shape.properties.get(name, PLAIN)
                self._fill(records, record, (*path, name), inner, found.get(name), own)
        elif (least := lowest(confidence)) is not None:
            record.confidences[key] = least
        if isinstance(value, list) and shape.items and (sheet := self._lists.get(shape.items)):
            outer = [record.cells[each] for each in record.sheet.positions]
            for number, element in enumerate(value):
                records.append(row := Record(sheet, {KEYS["id"]: record.cells[KEYS["id"]]}))
                row.cells |= zip(sheet.positions, [*outer, number + 1], strict=True)
                self._fill(records, row, (), shape.items, element, _part(confidence, number))

    def _review(self, records: list[Record]) -> None:
        """Adds the confidences as cells, and shades the doubtful values.

        A model that has begun to invent is sure of what follows from its inventions, such as their
        total. So where most of an answer's values are doubtful, all are.
        """
        if not (scored := [record for record in records if record.confidences]):
            return
        votes = [
            confidence
            for record in scored
            for key, confidence in record.confidences.items()
            if _is_short(record.cells[key])
        ]
        overall = records[0].cells[OVERALL] = median_high(votes) if votes else None
        for record in scored:
            doubtful = [
                key
                for key, confidence in record.confidences.items()
                if min(confidence, 1 if overall is None else overall) < self._min_confidence
            ]
            record.cells[DOUBTFUL] = "; ".join(".".join(key.path) for key in doubtful) or None
            record.shaded = {*doubtful, DOUBTFUL} if doubtful else set()
            for key, confidence in record.confidences.items():
                record.cells[Key(CONFIDENCES, ("confidence", *key.path))] = confidence


def _part(confidence: Any, step: str | int) -> Any:
    """An earlier release's row has no confidences, and an edited one's may not fit its answer."""
    if isinstance(confidence, dict):
        return confidence.get(step)
    has_it = isinstance(confidence, list) and step in range(len(confidence))
    return confidence[step] if has_it else None


def _is_short(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= SHORT_TEXT
    return not (value and isinstance(value, list | dict))


def _unused(name: str, is_taken: Callable[[str], bool]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(itertools.filterfalse(is_taken, itertools.chain([name], numbered)))
