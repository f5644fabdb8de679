"""The playground's files, and what it asks of the server beyond the API."""

import base64
import io
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.responses import Response

from foveal.errors import InputError
from foveal.media.documents import pages_of
from foveal.media.images import load_image
from foveal.media.kinds import HEAD_BYTES, has_pages, is_video
from foveal.media.urls import read_data_url
from foveal.media.videos import load_video
from foveal.ocr.page import FIGURE, read_page, require_libraries, sanitized
from foveal.prompts.modalities import IMAGE, modality_of_file, require_modality
from foveal.protocols.bodies import Envelope
from foveal.protocols.served import ServedModel
from foveal.server.options import ServerOptions
from foveal.server.transport import read_body, reply_aside

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data: blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
PICTURE_SIZE = (1024, 1024)
MAX_PAGE_CHARACTERS, MAX_FIGURES = 100_000, 64


class PageBody(Envelope):
    url: str  # A data URL.
    text: str = ""  # The model's answer about it.


def add_playground(app: FastAPI, served: ServedModel, flags: ServerOptions) -> None:
    own = {file.name: file for file in (files(__package__) / "playground").iterdir()}

    @app.get("/playground/{name}", include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in own:
            raise HTTPException(404)
        media_type = TYPES.get(name.rpartition(".")[2], "image/svg+xml")
        return Response(own[name].read_bytes(), headers=HEADERS, media_type=media_type)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return await file("index.html")

    def add(path: str, work: Callable[[ServedModel, PageBody], object]) -> None:
        @app.post(path, include_in_schema=False)
        async def handle(request: Request) -> Response:
            body = await read_body(request, PageBody, flags.max_body_bytes)
            return reply_aside(served.client, IMAGE.pool, partial(work, served, body))

    add("/playground/preview", _preview)
    add("/playground/render", _render)


def _preview(served: ServedModel, body: PageBody) -> dict[str, Any]:
    """The type of part that a file goes in, and its first picture as the model will get it."""
    data, media = read_data_url(body.url), served.client.prompts.media
    head = data[:HEAD_BYTES]
    require_modality(modality_of_file(head).name, media.modalities if media else ())
    if is_video(head):
        [first] = load_video(data).frames([0])
        return {"kind": "video", "pages": 0, "picture": _picture(first)}
    pages = pages_of(data)
    image = pages[0].load()
    found = {"kind": "file" if has_pages(head) else "image", "pages": len(pages)}
    if served.client.builder.ocr_recipe and len(pages) > 1:  # It reads a page at a time.
        found |= {"kind": "image", "url": _url(image, "png"), "pages": 1, "of": len(pages)}
    return found | {"picture": _picture(image)}


def _render(served: ServedModel, body: PageBody) -> dict[str, Any]:
    if not (recipe := served.client.builder.ocr_recipe):
        raise InputError("this model is not one for documents")
    figures = len(FIGURE.findall(body.text))
    if len(body.text) > MAX_PAGE_CHARACTERS or figures > MAX_FIGURES:
        raise InputError(f"it has over {MAX_PAGE_CHARACTERS} characters or {MAX_FIGURES} figures")
    require_libraries(recipe, needs_html=True)

    def load() -> Image.Image:
        (image := load_image(read_data_url(body.url))).thumbnail(PICTURE_SIZE)
        return image

    return {"html": sanitized(read_page(recipe, body.text, load, _picture).html())}


def _picture(image: Image.Image) -> str:
    image.thumbnail(PICTURE_SIZE)
    return _url(image, "jpeg")


def _url(image: Image.Image, format_: str) -> str:
    image.save(file := io.BytesIO(), format_)
    return f"data:image/{format_};base64,{base64.b64encode(file.getvalue()).decode()}"
