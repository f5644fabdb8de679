"""Token ids that are OpenAI's own. LangChain sends those in the place of a text to embed."""

from functools import cache
from typing import Any

from foveal.errors import InputError
from foveal.prompts.pooling import PoolingPrompts
from foveal.utils.extras import needs_extra

SEND_TEXT = "LangChain sends text instead if it is given check_embedding_ctx_length=False"


def are_openai_ids(given: Any, prompts: PoolingPrompts) -> bool:
    """`given` is a list of ids, or of such lists. Raises unless it is certain whose they are.

    Special tokens show that they are the model's, and an id that it lacks shows that they are not.
    A request has one tokenizer, so one such id tells for all its inputs.
    """
    is_flat = isinstance(given[0], int)
    if prompts.adds_special_tokens:
        inputs = [given] if is_flat else given
        doubtful = [ids for ids in inputs if not prompts.has_special_tokens(ids)]
    else:
        doubtful = [] if is_flat else given  # LangChain always sends a list of lists.
    if doubtful and not any(map(prompts.has_foreign_id, doubtful)):
        raise InputError(
            "these token ids have no special tokens around them, so they could be the model's or "
            f"OpenAI's. If they are the model's, set add_special_tokens to false. {SEND_TEXT}. Or "
            "start the server with --openai-token-ids, to read all ids as OpenAI's"
        )
    return bool(doubtful)


def text_of(ids: list[int]) -> str:
    """Raises unless OpenAI's tokenizer gives just these ids for some text."""
    encoding = _encoding()
    try:
        text: str = encoding.decode(ids, errors="strict")
    except (KeyError, ValueError, OverflowError):
        text = ""
    if encoding.encode_ordinary(text) != ids:
        raise _unreadable("no text has these ids in cl100k_base")
    return text


@cache
def _encoding() -> Any:
    try:
        import tiktoken

        return tiktoken.get_encoding("cl100k_base")
    except ImportError:
        raise _unreadable(needs_extra("that", "langchain")) from None
    except (OSError, ValueError) as error:
        raise _unreadable("tiktoken could not download their vocabulary") from error


def _unreadable(cause: str) -> InputError:
    return InputError(
        f"these token ids are not the model's, and cannot be read as OpenAI's: {cause}. "
        f"{SEND_TEXT}. The model's own ids are taken as they are if add_special_tokens is false"
    )
