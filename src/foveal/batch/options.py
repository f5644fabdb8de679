"""What a job asks of every item."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.errors import InputError
from foveal.options import option
from foveal.sampling_params import SamplingParams
from foveal.structured_outputs import StructuredOutputsParams
from foveal.utils import checks

SAMPLING = ("max_tokens", "temperature", "top_p", "top_k")
# The server's flags that a job takes too.
SERVER_OPTIONS = (
    "served_model_name",
    "chat_template_content_format",
    "default_chat_template_kwargs",
    "trust_request_chat_template",
    "trust_request_mm_kwargs",
    "enable_auto_tool_choice",
    "tool_call_parser",
)


@dataclass
class BatchOptions:
    prompt: str | None = option(None, str, "asked of every item, before any prompt of its own")
    system_prompt: str | None = option(None, str, "the system message of every item")
    json_schema: Any = option(None, str, "a JSON schema for the answers, or a file with one")
    max_tokens: int | None = option(
        None, int, "the longest answer (default: the model's, else the context)"
    )
    temperature: float | None = option(
        None, float, "from 0 to 2 (default: the model's, else 0, which is greedy)"
    )
    top_p: float | None = option(
        None, float, "the probability to draw within (default: the model's)"
    )
    top_k: int | None = option(None, int, "the tokens to draw among (default: the model's)")

    def __post_init__(self) -> None:
        for name in ("prompt", "system_prompt"):
            if getattr(self, name) is not None:
                checks.string(name, getattr(self, name))
        SamplingParams(**self.sampling)
        if self.json_schema is not None:
            self.json_schema = _read_schema(self.json_schema)

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: value for name in SAMPLING if (value := getattr(self, name)) is not None}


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
