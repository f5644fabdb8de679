"""Business documents of one page, each with a question that its text answers."""

import random
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFilter, ImageFont

PAGE = (800, 1024)
MARGIN = 56
MONTHS = ("January", "March", "April", "June", "July", "August", "October", "November")
SYLLABLES = ("bar", "cor", "del", "fen", "gal", "hol", "kin", "lor", "mar", "nor", "tam", "ver")
ENDINGS = ("by", "den", "field", "ford", "ley", "ton", "wick", "worth")
TRADES = ("Freight", "Foods", "Textiles", "Optics", "Timber", "Chemicals", "Printing", "Tools")
KINDS = ("INVOICE", "PURCHASE ORDER", "DELIVERY NOTE", "QUOTATION", "STATEMENT")
GOODS = (
    *("Copper wire", "Steel bolts", "Paper rolls", "Glass jars", "Oak boards", "Cotton thread"),
    *("Rubber seals", "Ink cartridges", "Brass hinges", "Floor tiles", "Air filters", "Lamp oil"),
)
COLUMNS = {"Item": 0, "Part number": 230, "Quantity": 410, "Unit price": 550}  # And their places.


class Document(NamedTuple):
    image: Image.Image
    question: str
    answer: str


class Contents(NamedTuple):
    company: str
    kind: str
    fields: dict[str, str]
    rows: list[tuple[str, ...]]


def document(seed: int, index: int) -> Document:
    """It does not depend on the others, so a shorter task is the start of a longer one."""
    rng = random.Random(f"{seed}/{index}")
    contents = invent(rng)
    question, answer = ask(contents, rng)
    return Document(_scanned(_printed(contents, rng), rng), question, answer)


def invent(rng: random.Random) -> Contents:
    fields = {label: FIELDS[label](rng) for label in rng.sample(list(FIELDS), 8)}
    rows = [
        (name, _code(rng), str(rng.randint(2, 950)), _money(rng, 400))
        for name in rng.sample(GOODS, rng.randint(5, 9))
    ]
    return Contents(_company(rng), rng.choice(KINDS), fields, rows)


def ask(contents: Contents, rng: random.Random) -> tuple[str, str]:
    if rng.random() < 0.5:
        label = rng.choice(list(contents.fields))
        return f"What is the {label.lower()}?", contents.fields[label]
    row, column = rng.choice(contents.rows), rng.randrange(1, len(COLUMNS))
    return f"What is the {list(COLUMNS)[column].lower()} of {row[0].lower()}?", row[column]


def _place(rng: random.Random) -> str:
    return "".join([*rng.sample(SYLLABLES, rng.randint(1, 2)), rng.choice(ENDINGS)]).title()


def _company(rng: random.Random) -> str:
    return f"{_place(rng)} {rng.choice(TRADES)}"


def _code(rng: random.Random) -> str:
    return f"{''.join(rng.choices('ABCDEFGHKMNPRSTVWXZ', k=2))}-{rng.randint(1000, 99999)}"


def _date(rng: random.Random) -> str:
    return f"{rng.choice(MONTHS)} {rng.randint(1, 28)}, {rng.randint(1975, 2020)}"


def _money(rng: random.Random, most: int) -> str:
    return f"${rng.randint(100, most * 100) / 100:,.2f}"


FIELDS: dict[str, Callable[[random.Random], str]] = {
    "Order number": _code,
    "Account number": lambda rng: str(rng.randint(10**6, 10**8)),
    "Tracking code": _code,
    "Issue date": _date,
    "Due date": _date,
    "Delivery date": _date,
    "Customer": _company,
    "Carrier": _company,
    "Destination": _place,
    "Deposit": lambda rng: _money(rng, 5000),
    "Credit limit": lambda rng: _money(rng, 90000),
    "Gross weight": lambda rng: f"{rng.randint(20, 9000)} kg",
}


def _printed(contents: Contents, rng: random.Random) -> Image.Image:
    page = Image.new("L", PAGE, rng.randint(225, 255))
    draw, ink, size = ImageDraw.Draw(page), rng.randint(0, 70), rng.randint(11, 19)
    line, right = size * rng.uniform(1.7, 2.3), PAGE[0] - MARGIN

    def write(x: float, y: float, text: str, size: int = size) -> None:
        draw.text((MARGIN + round(x), round(y)), text, ink, ImageFont.load_default(size))

    write(0, MARGIN, contents.company, 30)
    write(0, MARGIN + 46, contents.kind, 20)
    y = rng.uniform(170, 260)
    for number, (label, value) in enumerate(contents.fields.items()):
        write(number % 2 * 350, y + number // 2 * line, f"{label}: {value}")
    y += 4 * line + rng.uniform(30, 110)
    for row in [tuple(COLUMNS), *contents.rows]:
        for x, text in zip(COLUMNS.values(), row, strict=True):
            write(x, y, text)
        y += line
        rule = round(y - (line - size) / 2 + 2)
        draw.line((MARGIN, rule, right, rule), 170)
    return page


def _scanned(page: Image.Image, rng: random.Random) -> Image.Image:
    """Askew, soft and grainy."""
    page = page.rotate(rng.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor=255)
    page = page.filter(ImageFilter.GaussianBlur(rng.uniform(0.2, 0.8)))
    grain = Image.frombytes("L", PAGE, rng.randbytes(PAGE[0] * PAGE[1]))
    return Image.blend(page, grain, rng.uniform(0.02, 0.1))
