"""A model that reads every page as the same DocTags, unless its prompt says otherwise."""

from .helpers import picture, saved
from .scripted import save_scripted

BOX = "<loc_0><loc_0><loc_250><loc_100>"
SCRIPT = [
    "<doctag>",
    f"<section_header_level_1>{BOX}Sales</section_header_level_1>",
    f"<text>{BOX}1 < 2 & so on</text>",
    f"<otsl>{BOX}<ched>Region<ched>Units<nl><fcel>North<fcel>120<nl></otsl>",
    f"<picture>{BOX}</picture>",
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
    scripts += [["<SKIP>", f" <otsl>{BOX}</otsl>"]]
    return save_scripted(source, folder, TEMPLATE, scripts, special=["<doctag>", "</doctag>"])


def pdf_of(count):
    first, *rest = (picture(72, 144, seed) for seed in range(count))
    return saved(first, "PDF", save_all=True, append_images=rest)
