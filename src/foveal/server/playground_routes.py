"""The playground's files, and what it asks of the server beyond the API. No model takes part."""

import asyncio
import base64
import io
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, Request
from PIL import Image
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from foveal.errors import InputError
from foveal.media.audio import load_audio
from foveal.media.documents import pages_of, split_pages
from foveal.media.kinds import HEAD_BYTES, has_pages
from foveal.media.urls import read_data_url
from foveal.media.videos import load_video
from foveal.prompts.modalities import AUDIO, IMAGE, VIDEO, modality_of_file
from foveal.protocols.bodies import Envelope
from foveal.server.transport import ResponseWriter, WhileConnected, read_body, to_json
from foveal.serving.pools import Pool, Pools

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src data:; media-src blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A browser would look up the hosts of an answer's links.
    "Cache-Control": "no-cache",
}
PICTURE_SIZE = (1024, 1024)
MAX_MARKDOWN = 100_000  # Characters. The page shows the rest of a longer answer as plain text.


class PreviewBody(Envelope):
    url: str  # A data URL.
    page: Annotated[int, Field(ge=0)] = 0
    password: str | None = None


class RenderBody(Envelope):
    text: Annotated[str, Field(max_length=MAX_MARKDOWN)]


def add_playground(app: FastAPI, max_body_bytes: int) -> None:
    own = {file.name: file for file in (files(__package__) / "playground").iterdir()}
    pools = Pools()

    @app.get("/playground/{name}", include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in own:
            raise HTTPException(404)
        media_type = TYPES[name.rpartition(".")[2]]
        return Response(own[name].read_bytes(), headers=HEADERS, media_type=media_type)

    # Ollama's programs send HEAD to see whether a server is up.
    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def playground() -> Response:
        return await file("index.html")

    def add(path: str, kind: type[Envelope], pool: Pool, work: Callable[[Any], object]) -> None:
        async def reply(body: Envelope, writer: ResponseWriter) -> None:
            result = await asyncio.wrap_future(pools.submit(pool, partial(work, body)))
            await writer.reply(to_json(result))

        @app.post(path, include_in_schema=False)
        async def handle(request: Request) -> Response:
            return WhileConnected(partial(reply, await read_body(request, kind, max_body_bytes)))

    add("/playground/preview", PreviewBody, IMAGE.pool, _preview)
    add("/playground/render", RenderBody, "text", _render)


def _preview(body: PreviewBody) -> dict[str, Any]:
    """A file's kind, its number of pages, and a picture of it as a model will get it."""
    data = read_data_url(body.url)
    modality = modality_of_file(head := data[:HEAD_BYTES], data)
    if modality is AUDIO:
        load_audio(data)  # It says what is wrong with the file.
        return {"kind": "audio", "pages": 0}
    if modality is VIDEO:
        [first] = load_video(data).frames([0])
        return {"kind": "video", "pages": 0, "picture": _picture(first)}
    is_document = has_pages(head)
    pages = split_pages(data, head, password=body.password) if is_document else pages_of(data)
    if body.page >= len(pages):
        raise InputError(f"it has no page {body.page + 1}")
    kind = "locked document" if body.password else "document" if is_document else "image"
    return {"kind": kind, "pages": len(pages), "picture": _picture(pages[body.page].load())}


def _render(body: RenderBody) -> dict[str, str]:
    from foveal.ocr.rendering import to_html  # Its libraries would delay the server's start.

    return {"html": to_html(body.text)}


def _picture(image: Image.Image) -> str:
    image.thumbnail(PICTURE_SIZE)
    image.save(file := io.BytesIO(), "jpeg")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
