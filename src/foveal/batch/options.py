"""What a job asks of every item."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.errors import InputError
from foveal.protocols.options import AnswerOptions
from foveal.sampling_params import StructuredOutputsParams
from foveal.utils import checks
from foveal.utils.options import Options, option


@dataclass
class BatchOptions(AnswerOptions):
    prompt: str | None = option(None, str, "asked of every item, before any prompt of its own")
    json_schema: Any = option(None, object, "a JSON schema for the answers, or a file with one")
    dimensions: int | None = option(None, int, "cut each embedding to this length", low=1)

    @property
    def embedding(self) -> dict[str, Any]:
        return {} if self.dimensions is None else {"dimensions": self.dimensions}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.json_schema is not None:
            self.json_schema = _read_schema(self.json_schema)


@dataclass
class InputOptions(Options):
    """Which items a run answers. None of these bears on an item's answer."""

    per_page: bool = option(False, bool, "make an item of each page of a PDF or a TIFF")
    pages: str | None = option(None, str, "only these pages of each, such as 3-7 or 1,4,10-")
    include: list[str] | None = option(
        None, list, "only files that match, such as '*.{jpg,heic}'", repeats=True
    )
    exclude: list[str] | None = option(None, list, "no files or folders that match", repeats=True)
    redo_changed: bool = option(False, bool, "answer again an item that has changed")
    retry_errors: bool = option(False, bool, "run the failed items again")

    def __post_init__(self) -> None:
        self.include, self.exclude = (
            [p] if isinstance(p, str) else p for p in (self.include, self.exclude)
        )
        super().__post_init__()
        self.per_page |= self.pages is not None


@dataclass
class TableOptions(Options):
    """How the answers are shown. A finished job can be run again with others."""

    min_confidence: float = option(
        0.6, float, "a field with a lower confidence is doubtful", low=0, high=1
    )


def _read_schema(given: object) -> dict[str, Any]:
    if not isinstance(given, str | os.PathLike):
        return checks.mapping("json_schema", StructuredOutputsParams(json=given).json)
    try:
        is_inline = isinstance(given, str) and given.lstrip().startswith("{")
        schema = json.loads(
            str(given) if is_inline else Path(os.path.expanduser(given)).read_bytes()
        )
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"json_schema cannot be read: {error}") from error
    if not isinstance(schema, dict):
        raise InputError("json_schema must be a JSON object")
    return schema
