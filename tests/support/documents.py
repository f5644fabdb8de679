"""A model that reads every page as the same DocTags, unless its prompt says otherwise."""

from PIL import Image, ImageDraw, ImageFont

from .helpers import saved
from .media_files import pdf
from .scripted import save_scripted

BOXES = [f"<loc_0><loc_{top}><loc_400><loc_{top + 100}>" for top in range(0, 400, 100)]
SCRIPT = [
    "<doctag>",
    f"<section_header_level_1>{BOXES[0]}Sales</section_header_level_1>",
    f"<text>{BOXES[1]}1 < 2 & so on</text>",
    f"<otsl>{BOXES[2]}<ched>Region<ched>Units<nl><fcel>North<fcel>120<nl></otsl>",
    f"<picture>{BOXES[3]}</picture>",
    "</doctag>",
]
PAGE = "".join(SCRIPT)
TEMPLATE = (
    "{% for part in messages[-1].content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}"
    "{{ {'Loop': '<LOOP>', 'Skip': '<SKIP>'}.get(messages[-1].content[-1].text, '<READ>') }}"
)


def save_reader(source, folder):
    scripts = [["<READ>", *SCRIPT], ["<LOOP>", "again ", "and again ", "again "]]
    scripts += [["<SKIP>", f" <otsl>{BOXES[2]}</otsl>"]]
    return save_scripted(source, folder, TEMPLATE, scripts, special=["<doctag>", "</doctag>"])


def printed(seed=0):
    """The page that the model recites. The seed colours its figure."""
    draw = ImageDraw.Draw(page := Image.new("RGB", (200, 400), "white"))
    for top, text in ((30, "Sales"), (110, "1 < 2 & so on"), (180, "Region   Units\nNorth   120")):
        draw.text((20, top), text, "black", ImageFont.load_default(18))
    draw.rectangle((20, 250, 140, 310), (seed * 37 % 200, seed * 11 % 200, 90))
    return page


def pdf_of(count, first_seed=0):
    first, *rest = (printed(first_seed + n) for n in range(count))
    return saved(first, "PDF", save_all=True, append_images=rest, resolution=200)


def locked_pdf():
    """One blank page. /U is what the standard's 40-bit handler makes of the password "tulip"."""
    user = "a532af5b08b9b336387c338c059ff7fea4ad819573f65dea1f960d66d9dad35d"
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O ({'o' * 32}) /U <{user}> >>"
    return pdf(("/MediaBox [0 0 72 72]", ""), trailer=lock)
