"""The fields of Cohere, Jina, Voyage, TEI and vLLM to embed and rerank, translated or refused."""

from collections.abc import Collection
from typing import Any

from foveal.protocols.errors import APIError

SYNONYMS = {
    **dict.fromkeys(("normalize", "normalized", "activation", "raw_scores"), "use_activation"),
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


def translated(fields: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Returns the fields under our own names, for a route that has the `known` ones."""
    ours: dict[str, Any] = {}
    for name, value in fields.items():
        own = SYNONYMS.get(name, name)
        if isinstance(value, str | bool):
            value = VALUES.get(name, {}).get(value, value)
        if own == "truncate" and value == "START":
            raise APIError("truncate cannot be START: a text that is cut loses its end", name)
        if own in REFUSED and own not in known:
            if value not in ("", [], {}, *REFUSED[own]):
                raise APIError(f"{name} is not supported on this route", name)
        elif value not in [ours.setdefault(own, value)]:
            raise APIError(f"{own} is given twice with different values, once as {name}", own)
    return ours
