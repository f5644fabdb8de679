"""What `LLM`, `AsyncLLM` and `LLMEngine` do alike with their callers' arguments."""

from collections.abc import Mapping
from typing import Any

from foveal.errors import InputError
from foveal.outputs import EmbeddingOutput, EmbeddingRequestOutput, RequestOutput
from foveal.requests.pooling import vector_of
from foveal.utils import checks

KEY = "truncate_prompt_tokens"


def tokenization(params: object, tokenization_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """vLLM has taken `truncate_prompt_tokens` in both of these."""
    given = checks.mapping("tokenization_kwargs", tokenization_kwargs)
    if (keep := getattr(params, KEY, None)) is None:
        return given
    if given.get(KEY) not in (None, keep):
        raise InputError(f"{KEY} is given twice, with different values")
    return given | {KEY: keep}


def as_embedding(output: RequestOutput) -> EmbeddingRequestOutput:
    embedding = EmbeddingOutput(vector_of(output).tolist())
    return EmbeddingRequestOutput(
        output.request_id, embedding, output.prompt_token_ids, output.num_cached_tokens
    )
