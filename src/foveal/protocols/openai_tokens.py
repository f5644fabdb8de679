"""Token ids that are OpenAI's own. LangChain sends those in the place of a text to embed."""

from functools import cache
from typing import Any

from foveal.errors import InputError
from foveal.utils.extras import needs_extra

PROBLEM = (
    "these token ids lack the model's special tokens. If they are the model's all the same, set "
    "add_special_tokens to false. LangChain sends OpenAI's, unless check_embedding_ctx_length=False"
)


def text_of(ids: list[int]) -> str:
    """Raises unless OpenAI's tokenizer gives just these ids for some text."""
    encoding = _encoding()
    try:
        text: str = encoding.decode(ids, errors="strict")
    except (KeyError, ValueError, OverflowError):
        raise InputError(PROBLEM) from None
    if encoding.encode_ordinary(text) != ids:
        raise InputError(PROBLEM)
    return text


@cache
def _encoding() -> Any:
    try:
        import tiktoken

        return tiktoken.get_encoding("cl100k_base")
    except ImportError:
        raise InputError(f"{PROBLEM}. {needs_extra('Reading those', 'langchain')}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{PROBLEM}. tiktoken could not download their vocabulary") from error
