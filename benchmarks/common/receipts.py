"""Pictures of known receipts: sharp ones, blurred ones, and some that are no receipt at all."""

import datetime
import random
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFilter, ImageFont

SIDE = 512  # This is one tile of SmolVLM's.
KINDS = ("sharp", "sharp", "blurred", "sharp", "other", "sharp", "blurred", "sharp", "blurred")
KINDS += ("other",)
OWNERS = ("Harbor", "Maple", "Corner", "Golden", "Miller", "Sunset", "Union", "Willow", "Kestrel")
TRADES = ("Market", "Cafe", "Bakery", "Grocery", "Deli", "Store", "Pantry")
CITIES = ("Boston", "Leeds", "Denver", "Dublin", "Austin", "Perth", "Toronto", "Bristol", "Tucson")
GOODS = ("Milk", "Bread", "Coffee", "Apples", "Butter", "Rice", "Cheese", "Tea", "Eggs", "Soap")
GOODS += ("Honey", "Pasta", "Lemons", "Yogurt", "Olives", "Bagel", "Juice", "Flour")
WORDS = "the river rose all night and by morning our garden lay under a sheet of grey water".split()  # noqa: SIM905


class Sample(NamedTuple):
    kind: str
    picture: Image.Image
    truth: dict[str, Any] | None


def sample(number: int) -> Sample:
    rng, kind = random.Random(number), KINDS[number % len(KINDS)]
    if kind == "other":
        return Sample(kind, rng.choice([_landscape, _chart, _note])(rng), None)
    items = [
        {"name": name, "price": rng.randint(50, 2000) / 100}
        for name in rng.sample(GOODS, rng.randint(1, 3))
    ]
    truth = {
        "shop": {"name": f"{rng.choice(OWNERS)} {rng.choice(TRADES)}", "city": rng.choice(CITIES)},
        "date": str(datetime.date(2019, 1, 1) + datetime.timedelta(rng.randrange(2500))),
        "items": items,
        "total": round(sum(item["price"] for item in items), 2),
    }
    blur = rng.uniform(2, 6) if kind == "blurred" else 0
    return Sample(kind, _receipt(rng, truth).filter(ImageFilter.GaussianBlur(blur)), truth)


def _receipt(rng: random.Random, truth: dict[str, Any]) -> Image.Image:
    picture, draw = _canvas(_colour(rng))
    left, right, size = rng.randint(30, 70), SIDE - rng.randint(30, 70), rng.randint(22, 30)
    draw.rectangle((left, 16, right, SIDE - 16), fill=(250, 248, rng.randint(230, 250)))
    lines = [
        (truth["shop"]["name"], ""),
        (f"City: {truth['shop']['city']}", ""),
        (f"Date: {truth['date']}", ""),
        ("", ""),
        *((item["name"], f"{item['price']:.2f}") for item in truth["items"]),
        ("", ""),
        ("TOTAL", f"{truth['total']:.2f}"),
    ]
    for number, (label, amount) in enumerate(lines):
        font, y = ImageFont.load_default(size if number else size + 8), 40 + 1.55 * size * number
        draw.text((left + 24, y), label, "black", font)
        draw.text((right - 24, y), amount, "black", font, anchor="ra")
    return picture.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor=_colour(rng))


def _landscape(rng: random.Random) -> Image.Image:
    picture, draw = _canvas((130, 180, rng.randint(200, 255)))
    draw.circle((rng.randrange(SIDE), rng.randint(40, 140)), 40, "gold")
    for top in range(200, SIDE, 80):
        x = rng.randrange(SIDE)
        draw.ellipse((x - 500, top, x + 500, top + 600), (40, rng.randint(90, 190), 60))
    return picture


def _chart(rng: random.Random) -> Image.Image:
    picture, draw = _canvas("white")
    for place, x in enumerate(range(50, SIDE - 60, 85)):
        draw.rectangle((x, rng.randint(60, 400), x + 60, 450), _colour(rng))
        draw.text((x, 460), str(2018 + place), "black", ImageFont.load_default(24))
    return picture


def _note(rng: random.Random) -> Image.Image:
    picture, draw = _canvas("ivory")
    text = "\n".join(" ".join(rng.sample(WORDS, 5)) for _ in range(8))
    draw.text((30, 40), text.capitalize(), "navy", ImageFont.load_default(28), spacing=20)
    return picture


def _canvas(colour: Any) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    picture = Image.new("RGB", (SIDE, SIDE), colour)
    return picture, ImageDraw.Draw(picture)


def _colour(rng: random.Random) -> tuple[int, int, int]:
    return rng.randint(40, 160), rng.randint(40, 160), rng.randint(40, 160)
