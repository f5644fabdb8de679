"""Foveal: fast inference for vision-language and language models, with vLLM's interface."""

import importlib
import sys

from foveal.version import __version__
from foveal.vllm_paths import Importer

# Not typing's, whose import would lengthen the time in which Ctrl-C prints a traceback.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from foveal.async_llm import AsyncLLM, AsyncLLMEngine
    from foveal.batch.job import run_batch
    from foveal.engine_args import AsyncEngineArgs, EngineArgs
    from foveal.errors import EngineError, FovealError, InputError, ModelError, OverloadedError
    from foveal.inputs import TextPrompt, TokensPrompt
    from foveal.llm import LLM
    from foveal.llm_engine import LLMEngine
    from foveal.lora_request import LoRARequest
    from foveal.models import register_model
    from foveal.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        MediaReport,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from foveal.pooling_params import PoolingParams
    from foveal.sampling_params import RepetitionDetectionParams, RequestOutputKind, SamplingParams
    from foveal.structured_outputs import GuidedDecodingParams, StructuredOutputsParams

sys.meta_path.insert(0, Importer())

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "FovealError",
    "GuidedDecodingParams",
    "InputError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "MediaReport",
    "ModelError",
    "OverloadedError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RepetitionDetectionParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "register_model",
    "run_batch",
]

_MODULES = {
    "async_llm": ("AsyncLLM", "AsyncLLMEngine"),
    "batch.job": ("run_batch",),
    "engine_args": ("AsyncEngineArgs", "EngineArgs"),
    "errors": ("EngineError", "FovealError", "InputError", "ModelError", "OverloadedError"),
    "inputs": ("TextPrompt", "TokensPrompt"),
    "llm": ("LLM",),
    "llm_engine": ("LLMEngine",),
    "pooling_params": ("PoolingParams",),
    "lora_request": ("LoRARequest",),
    "models": ("register_model",),
    "outputs": (
        "CompletionOutput",
        "Logprob",
        "MediaReport",
        "RequestOutput",
        "EmbeddingOutput",
        "EmbeddingRequestOutput",
        "PoolingRequestOutput",
        "ScoringOutput",
        "ScoringRequestOutput",
    ),
    "sampling_params": ("RepetitionDetectionParams", "RequestOutputKind", "SamplingParams"),
    "structured_outputs": ("GuidedDecodingParams", "StructuredOutputsParams"),
}


def __getattr__(name: str) -> "Any":
    """Imports each name on first use, so that the command line starts without waiting for any."""
    for module, names in _MODULES.items():
        if name == module or name in names:
            found = importlib.import_module(f"foveal.{module}")
            return found if name == module else getattr(found, name)
    raise AttributeError(f"module 'foveal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
