"""Foveal: fast inference for vision-language and language models, with vLLM's interface."""

import importlib
from typing import TYPE_CHECKING, Any

from foveal.errors import FovealError, InputError, ModelError
from foveal.inputs import TextPrompt, TokensPrompt
from foveal.outputs import CompletionOutput, Logprob, RequestOutput
from foveal.sampling_params import RepetitionDetectionParams, RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from foveal.llm import LLM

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
]


def __getattr__(name: str) -> Any:
    """Imports the engine on first use, so that `foveal --help` does not wait for it."""
    if name == "LLM":
        return importlib.import_module("foveal.llm").LLM
    raise AttributeError(f"module 'foveal' has no attribute {name!r}")
