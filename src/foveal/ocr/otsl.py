"""Reads a table in OTSL, which DocTags and DocLang share: a token for each cell, row by row."""

from collections.abc import Iterable

from foveal.ocr.elements import Element

HEADERS = ("ched", "rhed", "corn")
MERGED = ("lcel", "ucel", "xcel")  # They continue the cell to their left, above them, or both.
CELLS = ("fcel", "ecel", "srow", "nl", *HEADERS, *MERGED)


def fill_table(table: Element, cells: Iterable[tuple[str, str]]) -> None:
    """Each cell is its token and the text after that. `nl` ends a row."""
    rows: list[list[tuple[str, str]]] = [[]]
    for kind, text in cells:
        rows += [[]] * (kind == "nl")
        if kind != "nl" or text:
            rows[-1].append(("fcel" if text and kind not in HEADERS else kind, text))
    rows = [row for row in rows if row]
    width = max(map(len, rows), default=0)
    rows = [row + [("ecel", "")] * (width - len(row)) for row in rows]
    table.cells = [[text for _, text in row] for row in rows]
    kinds = [[kind for kind, _ in row] for row in rows]
    while table.header_rows < len(rows) and "ched" in kinds[table.header_rows]:
        table.header_rows += 1
    for r, c in ((r, c) for r in range(len(rows)) for c in range(width)):
        if kinds[r][c] in MERGED:
            continue
        down = across = 1
        while kinds[r][c + across : c + across + 1] == ["lcel"]:
            across += 1
        while r + down < len(rows) and kinds[r + down][c] == "ucel":
            if set(kinds[r + down][c + 1 : c + across]) - set(MERGED):
                break
            down += 1
        if down * across > 1:
            table.spans.append([r, c, down, across])
            table.set_cell((r, c, down, across), table.cells[r][c])
