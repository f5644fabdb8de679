"""What `LLM`, `AsyncLLM` and `LLMEngine` share."""

import os
from typing import TYPE_CHECKING, Any, Self

from foveal.options import EngineOptions
from foveal.prompts.tokenizer import Tokenizer
from foveal.serving.client import EngineClient
from foveal.worker.model_spec import ModelSpec

if TYPE_CHECKING:
    from foveal.engine_args import EngineArgs


class Frontend:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        spec = ModelSpec.resolve(EngineOptions.from_keywords(model, **options))
        self._client = EngineClient(spec)

    @classmethod
    def from_engine_args(cls, engine_args: "EngineArgs") -> Self:
        return cls(**dict[str, Any](disable_log_stats=False) | vars(engine_args))

    def get_tokenizer(self) -> Tokenizer:
        return self._client.prompts.tokenizer
