"""Turns any prompt or chat into token ids, with a placeholder range for each item of media."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from foveal.errors import InputError
from foveal.inputs import PROMPT_KEYS, ExplicitEncoderDecoderPrompt, Message
from foveal.media import limits
from foveal.prompts.chat import ChatOptions, ChatRenderer
from foveal.prompts.guard import unmarked
from foveal.prompts.length import overflow, overflowing_start, require_bounded
from foveal.prompts.modalities import prompt_sources, require_modality
from foveal.prompts.modalities.base import Sources
from foveal.prompts.multimodal.media import PromptMedia
from foveal.prompts.multimodal.placeholders import LoadedItem, PlaceholderRange, Positions, locate
from foveal.prompts.tokenizer import Tokenizer
from foveal.utils import checks


@dataclass(frozen=True)
class Prompt:
    text: str | None  # The text before expansion, with one placeholder per item.
    token_ids: list[int]
    media: Sequence[PlaceholderRange] = ()
    cache_salt: str = ""
    is_split: bool = False  # Whether the answer's thought will be taken out of it.
    token_types: Sequence[int] = ()  # Which text of a pair each token belongs to.

    @cached_property
    def positions(self) -> Positions | None:
        """The M-RoPE positions, or None if each token's position is its index."""
        placed = any(placeholder.item.positions is not None for placeholder in self.media)
        return Positions(self.media) if placed else None


class Tokenization(NamedTuple):
    add_special_tokens: bool | None  # None adds them unless the text starts with BOS already.
    keep: int | None  # A longer prompt is cut to this many tokens.


class PromptProcessor:
    ANSWER_TOKENS = 1  # The room that a prompt must leave in the context.

    def __init__(
        self,
        tokenizer: Tokenizer,
        media: PromptMedia | None,
        vocab_size: int,
        max_length: int,
        why_no_images: str = "",
    ) -> None:
        self._why_no_images = why_no_images
        self.tokenizer = tokenizer
        self.media = media
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._must_fit = True
        self._cross_attends = bool(media and media.processor.cross_attends)
        limits.read_all()  # A malformed limit should fail at start-up, not in each request.

    def for_counting(self) -> "PromptProcessor":
        """Returns a copy that lets a prompt be empty, or longer than the context."""
        lenient = copy.copy(self)
        lenient._must_fit = False
        return lenient

    def from_prompt(
        self,
        prompt: object,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Processes a raw prompt, in which typed special tokens and placeholders take effect."""
        is_explicit = isinstance(prompt, Mapping) and "encoder_prompt" in prompt
        if is_explicit and not self._cross_attends:
            raise InputError("encoder_prompt is for an encoder-decoder model, such as Whisper")
        fields = _joined(prompt) if is_explicit else _fields(prompt)
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if text is None and ids is None:
            raise InputError("a prompt needs either prompt or prompt_token_ids")
        body = checks.string("prompt", text) if ids is None else self._checked_ids(ids)
        salt = checks.string("cache_salt", fields.get("cache_salt") or "")
        if isinstance(body, str):
            require_bounded(body)
        token_ids, media = self._tokenize(
            body,
            prompt_sources(fields.get("multi_modal_data"), fields.get("multi_modal_uuids")),
            checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
            | checks.mapping("mm_processor_kwargs", fields.get("mm_processor_kwargs")),
            self._tokenization(tokenization_kwargs, add_special_tokens=None),
            salt,
        )
        return Prompt(text, token_ids, media, salt)

    def from_chat(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str = "",
    ) -> Prompt:
        """Processes a chat, in which typed special tokens and placeholders stay plain text."""
        if self._cross_attends:
            raise InputError(
                "this model transcribes, and takes no chat. "
                "Use /v1/audio/transcriptions, `foveal transcribe` or LLM.generate"
            )
        body, sources = self._chat.render(messages, options)
        # As in transformers, a text model's template writes all its special tokens, and a vision
        # model's may leave BOS to the tokenizer.
        tokenization = self._tokenization(tokenization_kwargs, None if self.media else False)
        if tokenization.add_special_tokens and not isinstance(body, str):
            raise InputError("add_special_tokens cannot be on: Tekken's chats have their own BOS")
        overrides = checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
        token_ids, media = self._tokenize(body, sources, overrides, tokenization, cache_salt)
        text = unmarked(body) if isinstance(body, str) else self.tokenizer.decode(body)
        return Prompt(text, token_ids, media, cache_salt)

    @cached_property
    def _chat(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer, self.media, self._why_no_images)

    def _tokenize(
        self,
        body: str | list[int],
        sources: Sources,
        overrides: Mapping[str, Any],
        tokenization: Tokenization,
        salt: str,
    ) -> tuple[list[int], list[PlaceholderRange]]:
        for modality in sources:
            require_modality(modality, self.media.limits if self.media else (), self._why_no_images)
        if isinstance(body, str) and self._must_fit and tokenization.keep is None:
            self._require_may_fit(body)
        items: list[LoadedItem] = []
        attended: list[PlaceholderRange] = []
        if self.media and self._cross_attends:
            if isinstance(body, str):  # The tokenizer's own special tokens would end the text.
                body = self._encode(body, bool(tokenization.add_special_tokens))
            body = self.media.processor.decoder_prompt(body)
            if sources or self._must_fit:
                attended.append(self.media.attended(sources, overrides, salt))
        elif self.media:
            body, items = self.media.expand(body, sources, overrides, self._max_length, salt)
        elif overrides:
            raise InputError(
                f"this model takes no images, so it has no use for {', '.join(overrides)}"
            )
        if isinstance(body, str):
            body = self._encode(body, tokenization.add_special_tokens)
        body = self._checked_ids(body)
        if tokenization.keep is not None and len(body) > tokenization.keep:
            if items or attended:
                raise InputError("a prompt with images, videos or audio cannot be truncated")
            body = self._truncated(body, tokenization.keep)
        if self._must_fit and not body:
            raise InputError("the prompt is empty")
        if self._must_fit and len(body) + self.ANSWER_TOKENS > self._max_length:
            raise self._too_long(len(body))
        ranges = locate(body, items, self.media.slot_ids.values()) if self.media and items else []
        return body, ranges or attended

    def _require_may_fit(self, text: str) -> None:
        """Refuses a huge text early, if it surely cannot fit."""
        if start := overflowing_start(text, self.tokenizer.encode, self._max_length):
            raise self._too_long(f"over {start.tokens}")

    def _truncated(self, ids: list[int], keep: int) -> list[int]:
        return ids[-keep:]

    def _too_long(self, count: object) -> InputError:
        return overflow(
            self._max_length,
            f"the prompt has {count} tokens, but max_model_len is {self._max_length}, "
            "and that must leave room for the answer. Shorten the prompt",
        )

    def _encode(self, text: str, add_special_tokens: bool | None) -> list[int]:
        bos = self.tokenizer.bos_token
        if add_special_tokens is None:
            add_special_tokens = not (bos and text.startswith(bos))
        return self.tokenizer.encode(text, add_special_tokens)

    def _tokenization(self, kwargs: object, add_special_tokens: bool | None) -> Tokenization:
        keys = ("add_special_tokens", "truncate_prompt_tokens")
        given = checks.mapping("tokenization_kwargs", kwargs, keys)
        add = checks.boolean(keys[0], given[keys[0]]) if keys[0] in given else add_special_tokens
        keep = given.get(keys[1])
        if keep is not None:
            most = self._max_length - self.ANSWER_TOKENS
            keep = most if keep == -1 else checks.integer(keys[1], keep, low=1)
        return Tokenization(add, keep)

    def _checked_ids(self, ids: Any) -> list[int]:
        listed = checks.items("a prompt", ids.tolist() if hasattr(ids, "tolist") else ids)
        if all(type(id_) is int and 0 <= id_ < self._vocab_size for id_ in listed):
            return listed
        return [checks.integer("a token id", id_, 0, self._vocab_size - 1) for id_ in listed]


def _fields(prompt: object) -> dict[str, Any]:
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    return checks.mapping("a prompt", prompt, PROMPT_KEYS)


def _joined(prompt: object) -> dict[str, Any]:
    """Makes one prompt of the encoder's media and the decoder's text."""
    given = checks.mapping("a prompt", prompt, ExplicitEncoderDecoderPrompt.__annotations__)
    encoder, decoder = _fields(given.pop("encoder_prompt")), given.pop("decoder_prompt", None)
    if encoder.pop("prompt", None) or encoder.pop("prompt_token_ids", None):
        raise InputError("encoder_prompt takes no text; that goes in decoder_prompt")
    fields = _fields("" if decoder is None else decoder)
    for key, value in [*encoder.items(), *given.items()]:
        if value and fields.get(key):
            raise InputError(f"the prompt has {key} twice")
        fields[key] = value or fields.get(key)
    return fields
