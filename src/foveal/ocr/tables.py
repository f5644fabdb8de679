"""Checks a table against the text layer, lays one out from that, and carries one over a page."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from foveal.ocr.alignment import is_misreading
from foveal.ocr.boxes import Box
from foveal.ocr.elements import FURNITURE, Element
from foveal.ocr.layer import Layer, Token, text_of, tokens_of
from foveal.utils.arrays import Array

SLACK = 0.004, 0.003
PIPE_HEADER = re.compile(r"^(\|.*\|)\n(\|[-:| ]+\|)\n(?:\|.*\|\n?)*\Z", re.M)
NUMERIC = re.compile(r"[^\w]*\d[\d\W]*\w{0,2}")


class Phrase(NamedTuple):
    """Words of one line that stand close together."""

    box: Box
    words: list[int]


def words_in(table: Element, layer: Layer) -> Array:
    assert table.box
    return np.asarray(table.box.grown(*SLACK).holds(layer.boxes) & layer.is_open)


def correct_cells(table: Element, layer: Layer) -> tuple[float, list[Token]]:
    """Mends misread words and numbers, row by row.

    Returns the share of the words that are missing, invented or in the wrong row, and the missing.
    """

    def height(token: Token) -> float:
        return float(layer.boxes[token.words[0], 1::2].mean())

    theirs = [t for t in layer.among(words_in(table, layer)) if t.text[0].isalnum()]
    line = float(np.median([layer.box_of([token]).height for token in theirs] or [0]))
    left: dict[str, deque[Token]] = defaultdict(deque)
    for token in sorted(theirs, key=height):
        left[token.key].append(token)
    rows = []
    floor, wrong = 0.0, 0
    for _, group in groupby(table.places(), lambda place: place[0]):
        cells = {place: tokens_of(table.cells[place[0]][place[1]]) for place in group}
        own = [(p, t) for p, tokens in cells.items() for t in tokens if t.text[0].isalnum()]
        # A value that comes often must not be taken from a later row, so the rarest place the row.
        rare = [height(left[t.key][0]) for p, t in own if len(left[t.key]) == 1 and p[2] == 1]
        ceiling = max(rare, default=1) + 2 * line * (len(rare) < len(own) / 2) + line / 2
        heights, unmatched = [], []
        for place, token in own:
            fits = (t for t in left[token.key] if place[2] > 1 or floor < height(t) < ceiling)
            if match := next(fits, None):
                left[token.key].remove(match)
                heights += [height(match)] * (place[2] == 1)
            else:
                unmatched.append((place, token))
        rows.append((cells, unmatched, min(heights, default=0), max(heights, default=0)))
        floor = float(np.percentile(heights, 80)) + line / 2 if heights else floor

    missing = sorted((t for each in left.values() for t in each), key=lambda token: token.words)
    for cells, unmatched, top, bottom in rows:
        for place, token in unmatched:
            near = (t for t in missing if top - line / 2 < height(t) < bottom + line / 2)
            if better := next((t for t in near if is_misreading(token, t, layer)), None):
                missing.remove(better)
                cells[place] = [
                    replace(t, text=better.text) if t is token else t for t in cells[place]
                ]
                table.set_cell(place, text_of(cells[place]))
            else:
                wrong += 1
    # The model writes an exponent as a formula, and the layer as part of its word.
    formulas = "".join(re.findall(r"\$[_^][^$]*\$", table.content))
    missing = [t for t in missing if t.text not in formulas and not layer.is_garbled[t.words[0]]]
    return max(wrong, len(missing)) / max(len(theirs), 1), missing


def lacks_cells(table: Element, phrases: Sequence[int]) -> bool:
    """`phrases` counts those in each printed line. They tell only if each line is a row."""
    rows = zip(table.cells, phrases, strict=False)
    is_short = (sum(map(bool, row)) < count <= len(row) for row, count in rows)
    return len(phrases) == len(table.cells) and any(is_short)


def lay_out(table: Element, layer: Layer, rules: Sequence[float]) -> None:
    """Gives the table the rows and the columns in which the layer's words stand."""
    lines = _lines(layer, words_in(table, layer) & ~layer.is_garbled)
    columns = _columns([phrase.box for line in lines for phrase in line])
    table.cells, table.spans = [], []
    for r, row in enumerate(_rows(lines, columns, rules)):
        table.cells.append([""] * len(columns))
        cells: list[tuple[range, list[int]]] = []
        for span, words in sorted(row, key=lambda each: each[0].start):
            if cells and span.start < (last := cells[-1][0]).stop:
                cells[-1] = range(last.start, max(last.stop, span.stop)), cells[-1][1] + words
            else:
                cells.append((span, words))
        for span, words in cells:
            text = text_of(layer.among(np.isin(np.arange(len(layer.words)), words))).strip()
            table.set_cell((r, span.start, 1, len(span)), text)
            table.spans += [[r, span.start, 1, len(span)]] * (len(span) > 1)
    # A top row with gaps or wide cells names groups of columns, whose own headings are under it.
    top, *rest = table.cells
    has_groups = not all(top) or any(span[0] == 0 for span in table.spans)
    is_data = len(rest) < 2 or any(NUMERIC.match(cell) or len(cell) > 40 for cell in rest[0])
    table.header_rows = 1 + (has_groups and not is_data)


def _lines(layer: Layer, chosen: Array) -> list[list[Phrase]]:
    boxes = {n: Box(*layer.words[n].box) for n in np.flatnonzero(chosen).tolist()}
    height = float(np.median([box.height for box in boxes.values()]))
    phrases: list[Phrase] = []
    for number, box in boxes.items():
        if box.height > 2.5 * height:  # A heading on a slant belongs where it starts.
            box = Box(box.left, box.bottom - height, box.left + height, box.bottom)
        last = phrases[-1].box if phrases else None
        is_level = (
            last and box.top < last.bottom + height / 4 and last.top < box.bottom + height / 4
        )
        if last and is_level and -height < box.left - last.right < 0.9 * height:
            phrases[-1] = Phrase(Box.around([last, box]), [*phrases[-1].words, number])
        else:
            phrases.append(Phrase(box, [number]))
    lines: list[list[Phrase]] = []
    for phrase in sorted(phrases, key=lambda each: each.box.top + each.box.bottom):
        if lines and phrase.box.top < min(each.box.bottom for each in lines[-1]) - height / 4:
            lines[-1].append(phrase)
        else:
            lines.append([phrase])
    return lines


def _columns(boxes: list[Box]) -> list[tuple[float, float]]:
    """Columns part wherever far fewer phrases cross than on both sides, as only headings do."""
    edges = np.unique([side for box in boxes for side in box[::2]])
    middles, sides = (edges[:-1] + edges[1:]) / 2, np.array(boxes)[:, ::2]
    depths = ((sides[:, :1] < middles) & (middles < sides[:, 1:])).sum(0)

    def split(start: int, stop: int) -> list[tuple[float, float]]:
        part = depths[start:stop]
        peaks = np.minimum(np.maximum.accumulate(part), np.maximum.accumulate(part[::-1])[::-1])
        if not (is_gap := 3 * part < peaks).any():
            core = start + np.flatnonzero(2 * part >= part.max())
            return [(edges[core[0]], edges[core[-1] + 1])]
        gap = start + int(np.where(is_gap, part, np.inf).argmin())
        return split(start, gap) + split(gap + 1, stop)

    return split(0, len(depths)) if len(depths) else [(0, 1)]


def _rows(
    lines: list[list[Phrase]], columns: list[tuple[float, float]], rules: Sequence[float]
) -> list[list[tuple[range, list[int]]]]:
    """Each row's phrases, with their columns. Lines between two rules may be one wrapped row."""

    def span(box: Box) -> range:
        apart = [max(left - box.right, box.left - right) for left, right in columns]
        crossed = [n for n, gap in enumerate(apart) if gap < 0] or [int(np.argmin(apart))]
        return range(crossed[0], crossed[-1] + 1)

    rows = []
    for _, group in groupby(lines, lambda line: np.searchsorted(rules, line[0].box.top)):
        band = [[(span(phrase.box), phrase.words) for phrase in line] for line in group]
        firsts = sum(any(each.start == 0 for each, _ in line) for line in band)
        is_one_row = len(rules) > 2 and firsts <= 1 and len(band) < len(lines) / 2
        rows += [[phrase for line in band for phrase in line]] if is_one_row else band
    return rows


def carry_over(before: Sequence[Element], elements: list[Element]) -> None:
    """If a page begins with the rest of the last page's table, that gets its header again."""
    last = next((e for e in reversed(before) if e.label not in (*FURNITURE, "footnote")), None)
    first = next((e for e in elements if e.label not in FURNITURE), None)
    if not (last and first):
        return
    if last.cells and first.cells:
        rows = max(last.header_rows, 1)
        if _continues(last.cells[0], last.cells[-1], first.cells[0]):
            first.cells = [*map(list, last.cells[:rows]), *first.cells]
            heads = [[r, c, min(n, rows - r), m] for r, c, n, m in last.spans if r < rows]
            first.spans = heads + [[r + rows, *rest] for r, *rest in first.spans]
            first.header_rows = rows
    elif first.label == "markdown" and (table := PIPE_HEADER.search(last.text)):
        top, *rest = first.text.split("\n")
        header, bottom, opening = (
            [cell.strip() for cell in line.split("|")]
            for line in (table[1], last.text.rpartition("\n")[2], top)
        )
        if _continues(header, bottom, opening):
            rest = rest[1:] if rest and re.fullmatch(r"[-:| ]+", rest[0]) else rest
            first.text = "\n".join([table[1], table[2], top, *rest])


def _continues(header: list[str], last: list[str], first: list[str]) -> bool:
    """Whether `first` is one more row like `last`, and no header."""
    if len(first) != len(header) or any(a and a == b for a, b in zip(header, first, strict=True)):
        return False
    pairs = [(a, b) for a, b in zip(last, first, strict=False) if a and b]
    return all(bool(NUMERIC.fullmatch(a)) == bool(NUMERIC.fullmatch(b)) for a, b in pairs)
