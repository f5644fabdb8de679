"""Foveal: fast inference for vision-language and language models, with vLLM's interface."""

import importlib
import sys

from foveal.version import __version__ as __version__
from foveal.vllm_paths import Importer

sys.meta_path.insert(0, Importer())

_EXPORTS = {
    "async_llm": "AsyncLLM AsyncLLMEngine",
    "batch.job": "run_batch",
    "engine_args": "AsyncEngineArgs EngineArgs",
    "errors": "EngineError FovealError InputError ModelError OverloadedError",
    "inputs": "TextPrompt TokensPrompt",
    "llm": "LLM",
    "llm_engine": "LLMEngine",
    "lora_request": "LoRARequest",
    "models": "register_model",
    "ocr.api": "read_document",
    "outputs": """
        CompletionOutput EmbeddingOutput EmbeddingRequestOutput Logprob MediaReport
        PoolingRequestOutput RequestOutput ScoringOutput ScoringRequestOutput
    """,
    "pooling_params": "PoolingParams",
    "sampling_params": """
        RepetitionDetectionParams RequestOutputKind SamplingParams StructuredOutputsParams
    """,
}

# Not typing's, whose import would lengthen the time in which Ctrl-C prints a traceback.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from foveal.async_llm import AsyncLLM as AsyncLLM
    from foveal.async_llm import AsyncLLMEngine as AsyncLLMEngine
    from foveal.batch.job import run_batch as run_batch
    from foveal.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from foveal.engine_args import EngineArgs as EngineArgs
    from foveal.errors import EngineError as EngineError
    from foveal.errors import FovealError as FovealError
    from foveal.errors import InputError as InputError
    from foveal.errors import ModelError as ModelError
    from foveal.errors import OverloadedError as OverloadedError
    from foveal.inputs import TextPrompt as TextPrompt
    from foveal.inputs import TokensPrompt as TokensPrompt
    from foveal.llm import LLM as LLM
    from foveal.llm_engine import LLMEngine as LLMEngine
    from foveal.lora_request import LoRARequest as LoRARequest
    from foveal.models import register_model as register_model
    from foveal.ocr.api import read_document as read_document
    from foveal.outputs import CompletionOutput as CompletionOutput
    from foveal.outputs import EmbeddingOutput as EmbeddingOutput
    from foveal.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
    from foveal.outputs import Logprob as Logprob
    from foveal.outputs import MediaReport as MediaReport
    from foveal.outputs import PoolingRequestOutput as PoolingRequestOutput
    from foveal.outputs import RequestOutput as RequestOutput
    from foveal.outputs import ScoringOutput as ScoringOutput
    from foveal.outputs import ScoringRequestOutput as ScoringRequestOutput
    from foveal.pooling_params import PoolingParams as PoolingParams
    from foveal.sampling_params import RepetitionDetectionParams as RepetitionDetectionParams
    from foveal.sampling_params import RequestOutputKind as RequestOutputKind
    from foveal.sampling_params import SamplingParams as SamplingParams
    from foveal.sampling_params import StructuredOutputsParams as StructuredOutputsParams
else:
    __all__ = [name for names in _EXPORTS.values() for name in names.split()]

    def __getattr__(name: str) -> object:
        """Imports each name on first use, so that the command line waits for none."""
        for module, names in _EXPORTS.items():
            if name == module or name in names.split():
                found = importlib.import_module(f"foveal.{module}")
                return found if name == module else getattr(found, name)
        from foveal.removed import missing_attribute

        return missing_attribute(__name__, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
