"""How many wrong cells and right cells `foveal batch` shades, in a workbook of generated receipts.

Half the pictures are sharp receipts, three in ten are blurred, and two in ten are no receipt, so
that every cell of theirs is wrong. The default threshold was chosen on pictures 1000 to 1149.
With --rounds, it times the job instead, with confidences and without.
"""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import openpyxl
from openpyxl.cell import Cell

from benchmarks.common.flags import count, new_parser
from benchmarks.common.measuring import heading, in_turns, ratios, row, spread, timed
from benchmarks.common.receipts import KINDS, sample
from benchmarks.common.workloads import VLM
from foveal import FovealError, run_batch


def object_of(**properties: Any) -> dict[str, Any]:
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


TEXT, NUMBER = {"type": "string", "maxLength": 30}, {"type": "number"}
SCHEMA = object_of(
    shop=object_of(name=TEXT, city=TEXT),
    date={"type": "string", "format": "date"},
    items={"type": "array", "items": object_of(name=TEXT, price=NUMBER), "maxItems": 4},
    total=NUMBER,
)
PROMPT = (
    "Read this receipt as JSON: the shop's name and city, the date, the items with their names "
    "and prices, and the total."
)
JOB = {"prompt": PROMPT, "json_schema": SCHEMA, "max_tokens": 200, "max_image_tokens": 64}

parser = new_parser(__doc__)
parser.add_argument("--model", default=VLM)
parser.add_argument("--first", type=int, default=0, help="the first picture's number")
parser.add_argument("--pictures", type=count, default=100, help="default: %(default)s")
parser.add_argument("--min-confidence", type=float, help="default: the command's")
parser.add_argument("--rounds", type=count)
parser.add_argument("--keep", type=Path, help="a folder for the job, so that it can resume")


def is_right(cell: Cell, truth: object) -> bool:
    if isinstance(truth, str):
        text = f"{cell.value:%Y-%m-%d}" if cell.is_date else str(cell.value)
        return text.strip().casefold() == truth.casefold()
    return truth is not None and cell.value == truth


def rows_of(sheet: Any) -> list[dict[str, Cell]]:
    names, *rows = sheet.rows
    return [{name.value: cell for name, cell in zip(names, each, strict=True)} for each in rows]


def judged(
    cells: dict[str, Cell], items: list[dict[str, Cell]], truth: dict[str, Any]
) -> Iterator[tuple[Cell, bool]]:
    """Each item is compared with the receipt's line of the same name, or else of the same price."""
    for name in ("name", "city"):
        yield (
            cells[f"shop.{name}"],
            is_right(cells[f"shop.{name}"], truth.get("shop", {}).get(name)),
        )
    for name in ("date", "total"):
        yield cells[name], is_right(cells[name], truth.get(name))
    lines, paired = [*truth.get("items", ())], dict[int, dict[str, Any]]()
    for name in ("name", "price"):
        for place, item in enumerate(items):
            line = next((line for line in lines if is_right(item[name], line[name])), None)
            if line and place not in paired:
                paired[place] = lines.pop(lines.index(line))
    for place, item in enumerate(items):
        for name in ("name", "price"):
            yield item[name], is_right(item[name], paired.get(place, {}).get(name))


def print_shading(workbook: Path) -> None:
    results, items = map(rows_of, openpyxl.load_workbook(workbook))
    counts, unparsed = Counter[tuple[str, bool, bool]](), 0
    for cells in results:
        if cells["finish_reason"].value != "stop":
            unparsed += 1
            continue
        kind, _, truth = sample(int(Path(id_ := cells["id"].value).stem))
        own = [item for item in items if item["id"].value == id_]
        for cell, right in judged(cells, own, truth or {}):
            counts.update(
                (each, right, cell.fill.patternType is not None) for each in (kind, "all")
            )

    def share(kind: str, right: bool) -> str:
        total = (shaded := counts[kind, right, True]) + counts[kind, right, False]
        return f"{shaded} of {total} ({shaded / total:.0%})" if total else "none"

    print(heading("Pictures", "Wrong cells shaded", "Right cells shaded"))
    for kind in (*dict.fromkeys(KINDS), "all"):
        print(row(kind, share(kind, False), share(kind, True)))
    print(f"{unparsed} of {len(results)} answers were cut off, and have no cells.")


def print_times(model: str, pictures: Path, rounds: int) -> None:
    def run(options: dict[str, Any], _: int) -> tuple[float, dict[str, str]]:
        rows = run_batch(model, pictures, **JOB, **options)
        return timed(lambda: {each["id"]: each["text"] for each in rows})

    sides = in_turns(run, [{}, {"max_logprobs": 0}], rounds)
    if len({json.dumps(answers, sort_keys=True) for side in sides for _, answers in side}) > 1:
        raise FovealError("confidences have changed an answer")
    on, off = ([seconds for seconds, _ in side] for side in sides)
    print(f"Seconds with confidences: {spread(on)}. Without: {spread(off)}.")
    print(f"The ratio is {spread(ratios(on, off), '.3f')}, and the answers are the same.")


def main(
    model: str,
    first: int,
    pictures: int,
    min_confidence: float | None,
    rounds: int | None,
    keep: Path | None,
) -> None:
    with TemporaryDirectory() as scratch:
        folder, workbook = Path(scratch), (keep or Path(scratch)) / "receipts.xlsx"
        for number in range(first, first + pictures):
            sample(number).picture.save(folder / f"{number}.png", compress_level=1)
        if rounds:
            print_times(model, folder, rounds)
            return
        shown = {} if min_confidence is None else {"min_confidence": min_confidence}
        for _ in run_batch(model, folder, output=workbook, **JOB, **shown):
            pass
        print_shading(workbook)
