"""The bodies to embed, score and rerank. Other servers' fields are translated or refused."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from foveal.protocols.bodies import Conversation, Items, Queued
from foveal.protocols.dialects import set_once
from foveal.protocols.errors import APIError

Scored = str | dict[str, Any]
Count = Annotated[int, Field(ge=0)]  # 0 is no limit.

COHERE_TOKENS_PER_DOC = 4096
SYNONYMS = {
    **dict.fromkeys(("normalize", "normalized", "raw_scores"), "use_activation"),
    **dict.fromkeys(("input_type", "task"), "prompt_name"),
    "embedding_type": "encoding_format",
    "max_doc_length": "max_tokens_per_doc",
    "output_dimension": "dimensions",
    "return_text": "return_documents",
    "top_k": "top_n",
    "truncation": "truncate",
    "truncation_direction": "truncation_side",
}
VALUES: dict[str, dict[object, object]] = {
    "raw_scores": {True: False, False: True},
    "truncate": {"END": True, "NONE": False},
    "truncation_direction": {"Right": "right"},
}
# A route that lacks one of these fields accepts it only if empty, or at a listed neutral value.
REFUSED: dict[str, tuple[object, ...]] = {
    "embedding_types": (["float"],),
    "max_chunks_per_doc": (1,),
    "output_dtype": ("float",),
    "rank_fields": (["text"],),
    **dict.fromkeys(("late_chunking", "return_multivector", "return_embeddings"), (False,)),
    **dict.fromkeys(("max_tokens", "max_tokens_per_doc", "max_tokens_per_query"), (0,)),
    **dict.fromkeys(("instruction", "prompt", "prompt_name", "embd_normalize"), ()),
    **dict.fromkeys(("chat_template", "chat_template_kwargs", "max_image_tokens"), ()),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ()),
}


class PoolingBody(Queued):
    dimensions: int | None = None
    use_activation: bool | None = None
    truncate: bool | None = None  # None leaves it to truncate_prompt_tokens, and to that flag.
    # These are vLLM's. Foveal has just the behaviour that these values ask for.
    truncation_side: Literal["right"] = "right"
    padding: Literal["do_not_pad"] = "do_not_pad"

    @classmethod
    def in_our_terms(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return _translated(super().in_our_terms(fields), cls.model_fields)


class EmbeddingBody(PoolingBody, Conversation):
    input: str | Items[int] | Items[str] | Items[Items[int]] | None = Field(
        None, union_mode="smart"
    )
    messages: Items[dict[str, Any]] = []
    prompt_name: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "little"


class PairsBody(PoolingBody):
    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0
    instruction: str = ""


class ScoreBody(PairsBody):
    text_1: Scored | Items[Scored] = Field(
        validation_alias=AliasChoices("text_1", "data_1", "queries")
    )
    text_2: Scored | Items[Scored] = Field(
        validation_alias=AliasChoices("text_2", "data_2", "documents", "items")
    )


class RerankBody(PairsBody):
    query: Scored
    documents: Items[Scored]
    top_n: Count = 0
    return_documents: bool = True


class CohereRerankBody(RerankBody):
    use_activation: Literal[True] = True
    truncate: bool = True

    @classmethod
    def in_our_terms(cls, fields: dict[str, Any]) -> dict[str, Any]:
        ours = super().in_our_terms(fields)
        if ours.get("truncate") is not False:
            ours.setdefault("max_tokens_per_doc", COHERE_TOKENS_PER_DOC)
        return ours


def _translated(fields: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Returns the fields under our own names, for a route that has the `known` ones."""
    ours: dict[str, Any] = {}
    for name, value in fields.items():
        own = SYNONYMS.get(name, name)
        if isinstance(value, str | bool):
            value = VALUES.get(name, {}).get(value, value)
        if own == "truncate" and value == "START":
            raise APIError("truncate cannot be START: a text that is cut loses its end", name)
        if own in known or own not in REFUSED:
            set_once(ours, own, value, name)
        elif value not in ("", [], {}, *REFUSED[own]):
            raise APIError(f"{name} is not supported on this route", name)
    return ours
