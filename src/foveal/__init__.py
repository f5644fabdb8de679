"""Foveal: fast inference for vision-language and language models, with vLLM's interface."""

import importlib
from typing import TYPE_CHECKING, Any

from foveal.errors import FovealError, InputError, ModelError
from foveal.inputs import TextPrompt, TokensPrompt
from foveal.outputs import CompletionOutput, Logprob, RequestOutput
from foveal.sampling_params import RepetitionDetectionParams, RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from foveal.llm import LLM
    from foveal.models import register_model

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "FovealError",
    "InputError",
    "Logprob",
    "ModelError",
    "RepetitionDetectionParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "register_model",
]

_LAZY = {"LLM": "foveal.llm", "register_model": "foveal.models"}


def __getattr__(name: str) -> Any:
    """Imports the engine on first use, so that `foveal --help` does not wait for it."""
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'foveal' has no attribute {name!r}")
