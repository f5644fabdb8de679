"""A page in DocTags, as granite-docling and SmolDocling write it. docling-core reads those."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from docling_core.types.doc import (
    DocItem,
    DocItemLabel,
    DoclingDocument,
    ImageRefMode,
    PictureItem,
    TableItem,
)
from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.document import DocTagsDocument
from PIL import Image
from pydantic import AnyUrl

TAG = re.compile(r"</?\w+>")


class DocTagsPage:
    def __init__(
        self, text: str, image: Image.Image | None, save: Callable[[Image.Image], str]
    ) -> None:
        self._size = image.size if image else (1, 1)
        self.problem: str | None = None
        try:
            tags = DocTagsDocument.from_doctags_and_image_pairs([text], [image] if image else None)
            self._document = DoclingDocument.load_from_doctags(tags)
        except Exception as error:  # Tags that make no sense fail wherever they first matter.
            self._document = DoclingDocument(name="page")
            self.problem = f"its tags cannot be read ({type(error).__name__})"
        words = " ".join(TAG.sub(" ", text).split())
        if words and not any(self._items()):
            self.problem = self.problem or "its answer has no whole element"
            self._document.add_text(DocItemLabel.TEXT, words)
        for picture in self._document.pictures:
            if picture.image and (pixels := picture.image.pil_image):
                url = save(pixels)
                picture.image.uri = AnyUrl(url) if url.startswith("data:") else Path(url)

    def markdown(self) -> str:
        return self._document.export_to_markdown(image_mode=ImageRefMode.REFERENCED)

    def html(self) -> str:
        is_inline = any(
            p.image and isinstance(p.image.uri, AnyUrl) for p in self._document.pictures
        )
        mode = ImageRefMode.EMBEDDED if is_inline else ImageRefMode.REFERENCED
        page = self._document.export_to_html(image_mode=mode)
        return page.partition("<body>")[2].rpartition("</body>")[0]

    def elements(self) -> list[dict[str, Any]]:
        return [*map(self._element, self._items())]

    def _items(self) -> list[DocItem]:
        """Headers and footers are among these, though Markdown and HTML leave them out."""
        found = self._document.iterate_items(
            included_content_layers=set(ContentLayer), traverse_pictures=True
        )
        return [item for item, _ in found if isinstance(item, DocItem)]

    def _element(self, item: DocItem) -> dict[str, Any]:
        element: dict[str, Any] = {"label": item.label.value}
        if item.prov:
            sides = zip(item.prov[0].bbox.as_tuple(), self._size * 2, strict=True)
            element["box"] = [round(side / size, 4) for side, size in sides]
        if isinstance(item, TableItem):
            element["cells"] = [[cell.text for cell in row] for row in item.data.grid]
        elif isinstance(item, PictureItem) and item.image:
            element["figure"] = str(item.image.uri)
        return element | {k: getattr(item, k) for k in ("text", "level") if hasattr(item, k)}
