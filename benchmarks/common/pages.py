"""Pages of known text: prose, tables, two columns, lists, a scan on its side and a blank page."""

import io
import random
import re
from dataclasses import dataclass, field
from pathlib import Path

import pypdfium2
from PIL import Image
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Flowable, Frame, Paragraph, Spacer, Table

KINDS = ("prose", "table", "columns", "list")
SPECIAL = {4: "scan", 5: "blank"}  # They come early, so that a short run has every kind.
PLACES = ("North", "South", "East", "West", "Coastal")
PLACES += ("Central", "Upland", "Harbour", "Valley", "Island")
WHO = ("The survey team", "Each regional office", "The board", "Our auditor", "The night shift")
DID = ("reviewed", "replaced", "measured", "postponed", "approved", "inspected", "catalogued")
WHAT = ("the pumping stations", "every supplier's contract", "the winter timetable", "its archive")
WHEN = ("before the spring floods", "at the end of the quarter", "in under {} days", "for {} sites")
STYLES = getSampleStyleSheet()
GRID = [("GRID", (0, 0), (-1, -1), 0.5, "black"), ("FONT", (0, 0), (-1, 0), "Helvetica-Bold")]
MARGIN = 60
# These fill a page, since Foveal would encode its empty tiles only once.
SECTIONS = {"prose": 5, "table": 3, "columns": 5, "list": 3, "blank": 0}
STYLES["BodyText"].fontSize = STYLES["Bullet"].fontSize = 12
STYLES["BodyText"].leading = STYLES["Bullet"].leading = 19


@dataclass
class Truth:
    kind: str
    lines: list[str] = field(default_factory=list)
    cells: list[list[str]] = field(default_factory=list)


def write_pages(path: Path, count: int) -> list[Truth]:
    canvas = Canvas(str(path), A4, invariant=True)
    kinds = (SPECIAL.get(number, KINDS[number % len(KINDS)]) for number in range(count))
    truths = [_draw(canvas, kind, number) for number, kind in enumerate(kinds)]
    canvas.save()
    return truths


def scores(pages: list[str], truths: list[Truth]) -> tuple[float, float]:
    """The edits for each character of the text, and the share of cells right and in place."""
    from rapidfuzz.distance import Levenshtein

    edits = right = 0
    for page, truth in zip(pages, truths, strict=True):
        lines = [line for line in page.splitlines() if not re.fullmatch(r"[|:\- ]+", line)]
        words = re.sub(r"(?m)^(#+|-) |\|", " ", "\n".join(lines)).split()
        edits += Levenshtein.distance(" ".join(words), " ".join(truth.lines))
        rows = [line.strip("|").split("|") for line in lines if line.startswith("|")]
        for row, known in zip(rows, truth.cells, strict=False):
            right += sum(cell.strip() == text for cell, text in zip(row, known, strict=False))
    characters = sum(len(" ".join(truth.lines)) for truth in truths)
    return edits / characters, right / sum(len(row) for truth in truths for row in truth.cells)


def _draw(canvas: Canvas, kind: str, number: int) -> Truth:
    if kind == "scan":
        return _draw_scan(canvas, number)
    rng, truth, story = random.Random(number), Truth(kind), list[Flowable]()

    def sentence() -> str:
        return " ".join(map(rng.choice, (WHO, DID, WHAT, WHEN))).format(rng.randint(2, 90)) + "."

    def write(text: str, style: str = "BodyText", bullet: str | None = None) -> None:
        truth.lines.append(text)
        story.append(Paragraph(text, STYLES[style], bullet))

    if kind != "blank":
        write(f"Report {number + 1}: {rng.choice(PLACES)} District", "Heading1")
    for place in rng.sample(PLACES, SECTIONS[kind]):
        write(f"{place} Operations", "Heading2")
        write(" ".join(sentence() for _ in range(rng.randint(4, 6))))
    for _ in range(6 * (kind == "list")):
        write(sentence(), "Bullet", "\u2022")
    if kind == "table":
        truth.cells = [["Region", "Units", "Revenue", "Share"]] + [
            [place, str(rng.randint(5, 999)), f"{rng.randint(900, 99999):,}", f"{rng.random():.1%}"]
            for place in rng.sample(PLACES, 6)
        ]
        truth.lines += map(" ".join, truth.cells)
        story += [Spacer(0, 20), Table(truth.cells, 100, 26, style=GRID)]
    columns = 1 + (kind == "columns")
    width, height = (A4[0] - 2 * MARGIN) / columns, A4[1] - 2 * MARGIN
    for column in range(columns):
        frame = Frame(MARGIN + column * width, MARGIN, width, height, rightPadding=18)
        frame.addFromList(story, canvas)
    assert not (story and truth.cells), "the table does not fit"
    del truth.lines[len(truth.lines) - len(story) :]  # These paragraphs did not fit.
    canvas.showPage()
    return truth


def _draw_scan(canvas: Canvas, number: int) -> Truth:
    """A JPEG that lies on its side and a little askew, in a page that says how to turn it."""
    original = Canvas(file := io.BytesIO(), A4)
    truth, truth.kind = _draw(original, "table", number), "scan"
    original.save()
    image = pypdfium2.PdfDocument(file.getvalue())[0].render(150 / 72).to_pil().convert("L")
    askew = image.rotate(1.5, Image.Resampling.BICUBIC, fillcolor=255)
    askew.transpose(Image.Transpose.ROTATE_90).save(jpeg := io.BytesIO(), "JPEG", quality=60)
    canvas.setPageRotation(90)
    canvas.drawImage(ImageReader(jpeg), 0, 0, *A4[::-1])
    canvas.showPage()
    canvas.setPageRotation(0)
    return truth
