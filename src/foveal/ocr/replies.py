"""The replies of /v1/ocr, in the shape of Mistral's API."""

import base64
import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from PIL import Image

from foveal.media.limits import PAGES
from foveal.media.urls import read_url
from foveal.ocr import markup
from foveal.ocr.elements import FIGURES, Element
from foveal.ocr.model import Model
from foveal.ocr.options import DocumentOptions
from foveal.ocr.pages import Document, DocumentPage
from foveal.protocols.ocr.body import OcrBody
from foveal.protocols.served import ServedModel
from foveal.serving.tasks import Tasks
from foveal.utils import checks

CORNERS = ("top_left_x", "top_left_y", "bottom_right_x", "bottom_right_y")
BLOCK_TYPES = {
    **{label: label for label in ("caption", "code", "table", "title")},
    **dict.fromkeys(FIGURES, "image"),
    "formula": "equation",
    "list_item": "list",
    "page_header": "header",
    "page_footer": "footer",
    "section_header": "title",
}
Json = dict[str, Any]


def events(served: ServedModel, body: OcrBody, tasks: Tasks) -> Iterator[Json]:
    """Each takes a while, so the server asks for it on a thread."""
    fields = body.model_dump(include={"prompt", "max_tokens", "temperature"})
    model = Model(served, tasks, fields)
    assert served.client.prompts.media
    with checks.about("document"):
        data = read_url(body.document.url, served.client.prompts.media.loader.reach)
        document = Document(data, body.pages, 0, DocumentOptions(password=body.password), model)
        PAGES.require(count := len(document.indexes), f"{count} pages are asked for")
    yield {"type": "ocr.start", "page_count": document.count, "pages": document.indexes}
    room = body.image_limit
    for page in document.read(tasks):
        kept = [
            name for name, each in page.figures.items() if min(each.size) >= body.image_min_size
        ]
        page.figures = {name: page.figures[name] for name in kept[:room]}
        room = room and room - len(page.figures)
        yield {"type": "ocr.page", "page": _page(page, body, document.dpi)}
    usage = {"pages_processed": count, "doc_size_bytes": len(data)}
    yield {"type": "ocr.done", "model": body.model or served.names[0], "usage_info": usage}


def whole_reply(streamed: Iterator[Json]) -> Json:
    _, *pages, done = streamed
    del done["type"]
    return {"pages": [event["page"] for event in pages], **done}


def _page(page: DocumentPage, body: OcrBody, dpi: int) -> Json:
    page = page.with_urls({name: name for name in page.figures})
    is_sent = body.include_image_base64 or body.include_html
    urls = {name: _data_url(figure) for name, figure in page.figures.items() if is_sent}

    def corners(element: Element) -> Json:
        assert element.box and page.size
        return dict(zip(CORNERS, element.box.pixels(page.size), strict=True))

    def texts(label: str) -> str | None:
        return "\n".join(each.text for each in page.elements if each.label == label) or None

    def block(element: Element) -> Json:
        content = markup.markdown([element]) or element.text
        named = {"image_id": element.figure} if element.label in FIGURES else {}
        kind = BLOCK_TYPES.get(element.label, "text")
        return {"type": kind, **corners(element), "content": content, **named}

    shown, tables = _with_tables_apart(page, body.table_format)
    return {
        "index": page.number - 1,
        "markdown": markup.markdown(shown),
        "images": [
            {"id": each.figure, **corners(each)}
            | {"image_base64": urls[each.figure] if body.include_image_base64 else None}
            for each in page.elements
            if each.figure
        ],
        "tables": tables,
        "dimensions": page.size and {"dpi": dpi, "width": page.size[0], "height": page.size[1]},
        "header": texts("page_header"),
        "footer": texts("page_footer"),
        "blocks": [block(e) for e in page.elements if e.box] if body.include_blocks else None,
        "problems": page.problems,
        **({"html": page.with_urls(urls).html} if body.include_html else {}),
    }


def _with_tables_apart(page: DocumentPage, form: str | None) -> tuple[list[Element], list[Json]]:
    """With a format for tables, the text has a link in the place of each."""
    elements, tables = [*page.elements], list[Json]()
    for place, table in enumerate(page.elements):
        if form and table.cells:
            name = f"tbl-{page.number - 1}-{len(tables)}.{'html' if form == 'html' else 'md'}"
            pipes = replace(table, spans=[], header_rows=1)
            content = markup.html([table]) if form == "html" else markup.markdown([pipes])
            tables.append({"id": name, "content": content, "format": form})
            elements[place] = Element("markdown", text=f"[{name}]({name})")
    return elements, tables


def _data_url(figure: Image.Image) -> str:
    figure.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
