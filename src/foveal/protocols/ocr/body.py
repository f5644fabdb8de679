"""The body of /v1/ocr: Mistral's fields, and a few of our own."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from foveal.protocols.bodies import Envelope, Items, Part
from foveal.protocols.errors import APIError
from foveal.utils.notices import warn_once

Count = Annotated[int, Field(ge=0)]
REFUSED = (
    *("bbox_annotation_format", "document_annotation_format", "document_annotation_prompt"),
    "confidence_scores_granularity",
)


class ImageUrl(Part):
    url: str


class Chunk(Part):
    document_url: str | None = None
    image_url: str | ImageUrl | None = None

    @property
    def url(self) -> str:
        given = self.document_url or self.image_url
        if not given:
            problem = "document needs a document_url or an image_url. A file can be a data URL"
            raise APIError(problem, "document")
        return given if isinstance(given, str) else given.url


class OcrBody(Envelope):
    document: Chunk
    pages: Items[int] | Annotated[str, Field(max_length=1024)] | None = None  # From 0.
    include_image_base64: bool = False
    image_limit: Count | None = None
    image_min_size: Count = 0
    table_format: Literal["markdown", "html"] | None = None
    # Headers and footers always come in fields of their own.
    extract_header: bool = True
    extract_footer: bool = True
    include_blocks: bool = True
    id: str | None = None
    # The rest are ours.
    stream: bool = False
    include_html: bool = False
    password: str | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    keep_alive: Any = None

    @model_validator(mode="after")
    def _vet_other_fields(self) -> Self:
        for name in self.model_extra or {}:
            if name in REFUSED:
                raise APIError(f"{name} is not supported", name)
            warn_once("a request has the unknown field %a, which is ignored", name)
        return self
