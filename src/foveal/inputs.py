"""The forms that a prompt can take."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict


class _Extras(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None
    multi_modal_uuids: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    cache_salt: str | None


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Extras):
    prompt_token_ids: Sequence[int]


class ExplicitEncoderDecoderPrompt(TypedDict, total=False):
    encoder_prompt: TextPrompt  # It holds the audio, and no text.
    decoder_prompt: str | TextPrompt | TokensPrompt | None
    mm_processor_kwargs: Mapping[str, Any] | None


PROMPT_KEYS = ("prompt", "prompt_token_ids", *_Extras.__annotations__)
PromptType: TypeAlias = (
    str | Sequence[int] | TextPrompt | TokensPrompt | ExplicitEncoderDecoderPrompt
)
Message: TypeAlias = Mapping[str, Any]
