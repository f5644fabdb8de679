"""The routes that transcribe and translate an uploaded recording."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from fastapi import Request
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response

from foveal.media.audio import Audio, load_audio
from foveal.protocols.audio.body import TranscriptionBody, TranslationBody
from foveal.protocols.audio.reply import Reply
from foveal.protocols.endpoint import Streamed
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.server.model_routes import ModelRoutes
from foveal.server.transport import (
    ResponseWriter,
    WhileConnected,
    body_pieces,
    to_json,
    to_json_in_pieces,
)
from foveal.serving.tasks import Tasks
from foveal.speech.transcriber import WINDOWS_AT_ONCE, Sender, Transcriber
from foveal.speech.transcript import Passage
from foveal.speech.windows import Window
from foveal.utils import checks

T = TypeVar("T")

ROUTES = {
    "/v1/audio/transcriptions": (TranscriptionBody, "Transcribe a recording"),
    "/v1/audio/translations": (TranslationBody, "Translate a recording into English text"),
}
STEP_SECONDS = 20  # A recording is read in such steps, and a client may leave between them.


def add_audio(routes: ModelRoutes) -> None:
    for path, (kind, summary) in ROUTES.items():
        routes.add(path, kind, _transcribe, summary, read=partial(_read_form, kind))


async def _read_form(
    kind: type[TranscriptionBody], request: Request, limit: int
) -> TranscriptionBody:
    pieces = body_pieces(request, limit)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise APIError("the header Content-Type must be multipart/form-data", status=415)
    parser = MultiPartParser(request.headers, pieces, max_files=1)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise APIError(f"the form cannot be read: {error.message}") from error
    try:
        fields = form.multi_items()
        return kind.of_form([(k, v if isinstance(v, str) else await v.read()) for k, v in fields])
    finally:
        await form.close()


def _transcribe(served: ServedModel, body: TranscriptionBody, _: str | None) -> Response:
    return WhileConnected(partial(_respond, served, body))


async def _respond(served: ServedModel, body: TranscriptionBody, writer: ResponseWriter) -> None:
    recipe, tokenizer = served.client.builder.speech, served.client.prompts.tokenizer
    transcriber = Transcriber(recipe, tokenizer, body.options, body.timed_format, body.sampling)
    with closing(Tasks(served.client)) as tasks, checks.about("file"):
        with checks.naming("the file"):
            audio = await _aside(tasks, partial(load_audio, body.file))
        sender = Sender(tasks, body.priority, served.lora, served.own_salt(""))
        passages = _passages(transcriber, audio, sender, body.stream)
        reply = Reply(body, tokenizer, audio.seconds)
        if body.stream:
            async with writer.streaming(Streamed()):
                async for passage in passages:
                    await writer.start()
                    await writer.event(to_json(reply.add(passage)), None)
                await writer.start()
                await writer.event(to_json(reply.last_event()), None)
            return
        async for passage in passages:
            reply.add(passage)
        await writer.reply(*await _aside(tasks, partial(_encoded, reply)))


async def _passages(
    transcriber: Transcriber, audio: Audio, sender: Sender, starts_slowly: bool
) -> AsyncIterator[Passage]:
    """Yields them in order, while later windows run. A slow start gives the first one sooner."""
    cutter, tasks = transcriber.cutter(audio), sender.tasks
    started, most = deque[asyncio.Future[list[Passage]]](), 1 if starts_slowly else WINDOWS_AT_ONCE
    try:
        for limit in [*range(STEP_SECONDS, int(audio.seconds), STEP_SECONDS), math.inf]:
            with checks.naming("the file"):
                windows = await _aside(tasks, partial(list[Window], cutter.before(limit)))
            started += (_aside(tasks, partial(transcriber.passages, [w], sender)) for w in windows)
            while started and (len(started) >= most or started[0].done() or limit == math.inf):
                for passage in await started.popleft():
                    yield passage
                most = min(most + 2, WINDOWS_AT_ONCE)
    finally:
        for future in started:
            future.cancel()


def _aside(tasks: Tasks, work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(tasks.submit(work))


def _encoded(reply: Reply) -> tuple[str, str]:
    whole = reply.whole()
    return (to_json_in_pieces(whole), "application/json") if isinstance(whole, dict) else whole
