"""`read_document`: a document's pages, in Python."""

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from foveal.batch.options import BatchOptions
from foveal.errors import InputError
from foveal.llm import LLM
from foveal.media.documents import PASSWORD_VARIABLE
from foveal.ocr.options import (
    ASKED,
    ENGINE_DEFAULTS,
    DocumentOptions,
    fit_engine,
    require_libraries,
)
from foveal.options import EngineOptions
from foveal.protocols.options import ProtocolOptions
from foveal.protocols.served import ServedModel
from foveal.serving.client import EngineClient
from foveal.serving.tasks import Tasks
from foveal.worker.model_spec import ModelSpec

if TYPE_CHECKING:
    from foveal.ocr.pages import DocumentPage


def read_document(
    model: str | os.PathLike[str] | LLM,
    document: str | os.PathLike[str] | bytes | Image.Image,
    *,
    pages: str | Sequence[int] | None = None,
    password: str | None = None,
    dpi: int | None = None,
    **options: Any,
) -> Generator["DocumentPage", None, None]:
    """Yields the pages in order, each as soon as it is read. The keywords are `foveal ocr`'s flags.

    A model that is given by its name is loaded for this document. An `LLM` can read many.
    """
    require_libraries()
    from foveal.ocr.model import Model
    from foveal.ocr.pages import Document

    asked = BatchOptions(**{name: options.pop(name) for name in ASKED if name in options})
    reading = DocumentOptions(dpi, password or os.environ.get(PASSWORD_VARIABLE))
    source = Path(document).expanduser() if isinstance(document, str | os.PathLike) else document
    with ExitStack() as stack:
        if isinstance(model, LLM):
            if options:
                raise InputError(f"{min(options)} cannot be given beside a model that is loaded")
            client = model._client
        else:
            spec = ModelSpec.resolve(
                EngineOptions.from_keywords(model, **ENGINE_DEFAULTS | options)
            )
            fit_engine(spec)
            stack.callback((client := EngineClient(spec)).stop)
        tasks = stack.enter_context(closing(Tasks(client)))
        fields = asked.sampling | {"prompt": asked.prompt, "seed": options.get("seed")}
        reader = Model(ServedModel(client, ProtocolOptions()), tasks, fields)
        yield from Document(source, pages, 1, reading, reader).read(tasks)
