"""Writes elements as Markdown and as HTML, so that their text shows as it was typed."""

import re
from collections.abc import Callable, Iterable, Sequence
from html import escape
from itertools import groupby

from foveal.ocr.elements import FIGURES, FURNITURE, INLINE_FORMULA, Element
from foveal.ocr.rendering import mathml, sanitized, to_html

BULLET = re.compile(r"[-*•·∙◦▪▫■□●○◆‣\u2043\u2013\uf0a7\uf0b7] +(?=\S)|[•·◦▪■●\uf0a7\uf0b7](?=\S)")
NUMBER = re.compile(r"(0|[1-9][0-9]{0,8})\. (?=\S)")
# Neither format can number a list so, and a bullet beside such a label would be one too many.
LABEL = re.compile(r"[(\[]?(\d+(\.\d+)*|[a-zA-Z]|[ivxIVX]+)[.)\]] ")
BOXES = {"checkbox_selected": "☑ ", "checkbox_unselected": "☐ "}
# Only what a renderer would take for markup is escaped, so that the file stays easy to read.
MARKUP = re.compile(
    r"""\\(?=[!-/:-@\[-`{-~\n]|\Z) | ` | (?<![ ])\* | \*(?![ ]) | &(?=\#?\w+;)
    | (?<![^\W_])_ | _(?![^\W_]) | <(?=[A-Za-z/!?]|[^\s<>]*@) | \](?=[(\[:]) | \[(?=\^)""",
    re.VERBOSE,
)
BLOCK_START = re.compile(r"[#>]|[-+](?=[-\s]|\Z)|\[(?=[ xX]\])")
NUMBER_START = re.compile(r"\A([0-9]+)(?=[.)](?:\s|\Z))")


def markdown(elements: Iterable[Element]) -> str:
    blocks: list[str] = []
    was_numbered = False
    for start, items in _blocks(elements):
        if start is None:
            blocks += filter(None, [_markdown_block(items[0])])
        else:
            # A renderer would join two numbered lists, and count on from the first.
            blocks += ["<!-- -->"] * (was_numbered and start >= 0)
            marks = ("-" if start < 0 else f"{start + n}." for n in range(len(items)))
            lines = (f"{mark} {_line(e.text)}" for mark, e in zip(marks, items, strict=True))
            blocks.append("\n".join(lines))
        was_numbered = start is not None and start >= 0
    return "\n\n".join(blocks)


def html(elements: Iterable[Element]) -> str:
    """Nothing in it runs, or loads anything but its figures."""
    blocks = []
    for start, items in _blocks(elements):
        if start is None:
            blocks.append(_html_block(items[0]))
        else:
            lines = "".join(f"<li>{_inline_html(item.text)}</li>" for item in items)
            blocks.append(f"<ul>{lines}</ul>" if start < 0 else f'<ol start="{start}">{lines}</ol>')
    return sanitized("\n".join(blocks))


def _blocks(elements: Iterable[Element]) -> list[tuple[int | None, list[Element]]]:
    """Lists come with their first number, or -1 for bullets, and their items without markers."""
    blocks: list[tuple[int | None, list[Element]]] = []
    for element in elements:
        is_item, text = element.label == "list_item", element.text
        if element.label in FURNITURE or not (element.content or element.figure):
            continue
        if (is_item or element.label == "text") and (found := NUMBER.match(text)):
            number, text = int(found[1]), text[found.end() :]
        elif is_item and not LABEL.match(text):
            number, text = -1, text[found.end() :] if (found := BULLET.match(text)) else text
        else:
            blocks.append((None, [element]))
            continue
        start, items = blocks[-1] if blocks else (None, [])
        if start is None or number != (start if start < 0 else start + len(items)):
            blocks.append((number, items := []))
        items.append(Element("list_item", text=text))
    return blocks


def _markdown_block(element: Element) -> str:
    text = element.text
    match element.label:
        case "markdown":
            return text
        case "title" | "section_header":
            return f"{'#' * min(element.level + 1, 6)} " + re.sub(r"#\Z", r"\#", _inline(text))
        case "formula":
            return f"$${' '.join(text.split())}$$"
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}{element.language}\n{text}\n{fence}"
        case "table" if element.spans or element.header_rows > 1:  # Pipes cannot show these.
            return _html_table(element, _escaped)
        case "table":
            rows = [[_inline(cell).replace("|", r"\|") for cell in row] for row in element.cells]
            rows.insert(1, ["---"] * len(rows[0]))
            return "\n".join(f"| {' | '.join(row)} |" for row in rows)
        case label if label in FIGURES and element.figure:
            words = re.sub(
                r"([!-/:-@\[-`{-~])", lambda m: "\\" * (m[0] in "\\[]`<&*_$") + m[0], text
            )
            return f"![{words or 'Image'}]({element.figure})"
    return _line(BOXES.get(element.label, "") + text)


def _html_block(element: Element) -> str:
    text = element.text
    match element.label:
        case "markdown":
            return to_html(text)
        case "title" | "section_header":
            return f"<h{(level := min(element.level + 1, 6))}>{_inline_html(text)}</h{level}>"
        case "formula":
            return f"<p>{mathml(text, is_block=True)}</p>"
        case "code":
            return f"<pre><code>{escape(text)}</code></pre>"
        case "table":
            return _html_table(element, _inline_html)
        case label if label in FIGURES and element.figure:
            words = f' alt="{escape(text)}"' if text else ""
            return f'<figure><img src="{escape(element.figure)}"{words}></figure>'
    return f"<p>{_inline_html(BOXES.get(element.label, '') + text)}</p>"


def _html_table(table: Element, convert: Callable[[str], str]) -> str:
    rows = dict.fromkeys(range(len(table.cells)), "")
    for row, places in groupby(table.places(), lambda place: place[0]):
        tag = "th" if row < table.header_rows else "td"
        for _, column, *sizes in places:
            named = zip(("rowspan", "colspan"), sizes, strict=True)
            spans = "".join(f' {name}="{size}"' for name, size in named if size > 1)
            rows[row] += f"<{tag}{spans}>{convert(table.cells[row][column])}</{tag}>"
    return "\n".join(["<table>", *(f"<tr>{cells}</tr>" for cells in rows.values()), "</table>"])


def _line(text: str) -> str:
    """Text at the start of a block, where more characters have a meaning."""
    line = NUMBER_START.sub(r"\1\\", _inline(text))
    return "\\" * bool(BLOCK_START.match(line)) + line


def _inline(text: str) -> str:
    def plain(words: str) -> str:
        words = MARKUP.sub(r"\\\g<0>", words)
        for sign in "$~":  # One alone opens nothing.
            words = words.replace(sign, f"\\{sign}") if text.count(sign) > 1 else words
        return words.replace("\n", "<br>")

    return _around_formulas(text, plain, lambda tex: f"${tex}$")


def _inline_html(text: str) -> str:
    return _around_formulas(text, _escaped, lambda tex: mathml(tex, is_block=False))


def _escaped(text: str) -> str:
    return escape(text, quote=False).replace("\n", "<br>")


def _around_formulas(text: str, plain: Callable[[str], str], formula: Callable[[str], str]) -> str:
    """Formulas that touch become one, as `$$` between them would open a block."""
    pieces: Sequence[str] = re.split(f"((?:{INLINE_FORMULA.pattern})+)", text)
    return "".join(
        formula(piece[1:-1].replace("$$", "{}")) if number % 2 else plain(piece)
        for number, piece in enumerate(pieces)
    )
