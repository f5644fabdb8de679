"""The route that turns a document into Markdown, whole or a page at a time."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from starlette.responses import Response

from foveal.ocr.options import require_libraries
from foveal.protocols.endpoint import Streamed
from foveal.protocols.ocr.body import OcrBody
from foveal.protocols.served import ServedModel
from foveal.server.model_routes import ModelRoutes
from foveal.server.transport import ResponseWriter, WhileConnected, to_json, to_json_in_pieces
from foveal.serving.tasks import Tasks

T = TypeVar("T")


def add_ocr(routes: ModelRoutes) -> None:
    routes.add("/v1/ocr", OcrBody, _ocr, "Turn a document into Markdown, in Mistral's API")


def _ocr(served: ServedModel, body: OcrBody, _: str | None) -> Response:
    require_libraries()
    return WhileConnected(partial(_respond, served, body))


async def _respond(served: ServedModel, body: OcrBody, writer: ResponseWriter) -> None:
    with closing(Tasks(served.client)) as tasks:

        async def aside(work: Callable[[], T]) -> T:
            return await asyncio.wrap_future(tasks.submit(work))

        await aside(partial(__import__, "foveal.ocr.replies"))  # It would stall every stream.
        from foveal.ocr.replies import events, whole_reply

        streamed = events(served, body, tasks)
        if not body.stream:
            await writer.reply(await aside(lambda: to_json_in_pieces(whole_reply(streamed))))
            return
        texts = map(to_json, streamed)
        async with writer.streaming(Streamed()):
            while text := await aside(partial(next, texts, "")):
                await writer.start()
                await writer.event(text, None)
