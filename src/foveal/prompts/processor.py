"""The merged processor: one path from any prompt to token ids with their images placed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from foveal import checks
from foveal.errors import InputError
from foveal.inputs import Message
from foveal.prompts.chat import ChatOptions, ChatRenderer
from foveal.prompts.guard import unmarked
from foveal.prompts.images import KeyedItem, PlaceholderRange, PromptImages
from foveal.prompts.sources import Source, prompt_sources
from foveal.prompts.tokenizer import Tokenizer

PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "multi_modal_uuids",
    "mm_processor_kwargs",
    "cache_salt",
)


@dataclass(frozen=True)
class Prompt:
    text: str | None  # With one placeholder per image.
    token_ids: list[int]
    images: Sequence[PlaceholderRange] = ()
    cache_salt: str = ""


class Tokenization(NamedTuple):
    add_special_tokens: bool
    keep_last: int | None


class PromptProcessor:
    def __init__(
        self, tokenizer: Tokenizer, images: PromptImages | None, vocab_size: int, max_length: int
    ) -> None:
        self.tokenizer = tokenizer
        self.images = images
        self._vocab_size = vocab_size
        self._max_length = max_length

    def from_prompt(
        self,
        prompt: object,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """A raw prompt: every special token and placeholder in it counts."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        fields = checks.mapping("a prompt", prompt, PROMPT_KEYS)
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if text is None and ids is None:
            raise InputError("a prompt needs either prompt or prompt_token_ids")
        body = checks.string("prompt", text) if ids is None else self._checked_ids(ids)
        token_ids, images = self._tokenize(
            body,
            prompt_sources(fields.get("multi_modal_data"), fields.get("multi_modal_uuids")),
            checks.mapping("mm_processor_kwargs", mm_processor_kwargs)
            | checks.mapping("mm_processor_kwargs", fields.get("mm_processor_kwargs")),
            self._tokenization(tokenization_kwargs, add_special_tokens=True),
        )
        salt = checks.string("cache_salt", fields.get("cache_salt") or "")
        return Prompt(text, token_ids, images, salt)

    def from_chat(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """A conversation: its text stays text, and only its image parts are images."""
        text, sources = self._chat.render(messages, options)
        token_ids, images = self._tokenize(
            text,
            sources,
            checks.mapping("mm_processor_kwargs", mm_processor_kwargs),
            # A template writes whatever special tokens it wants.
            self._tokenization(tokenization_kwargs, add_special_tokens=False),
        )
        return Prompt(unmarked(text), token_ids, images)

    @cached_property
    def _chat(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer, self.images.placeholder if self.images else "")

    def _tokenize(
        self,
        body: str | list[int],
        sources: list[Source],
        image_options: Mapping[str, Any],
        tokenization: Tokenization,
    ) -> tuple[list[int], list[PlaceholderRange]]:
        items: list[KeyedItem] = []
        if self.images:
            body, items = self.images.expand(body, sources, image_options, self._max_length)
        elif sources or image_options:
            raise InputError("this model takes no images")
        if isinstance(body, str):
            body = self._checked_ids(self.tokenizer.encode(body, tokenization.add_special_tokens))
        if tokenization.keep_last is not None and len(body) > tokenization.keep_last:
            if items:
                raise InputError("a prompt with images cannot be truncated")
            body = body[-tokenization.keep_last :]
        if not body:
            raise InputError("the prompt is empty")
        if len(body) >= self._max_length:
            raise InputError(
                f"the prompt has {len(body)} tokens, but max_model_len is {self._max_length}, "
                "and that must leave room for the answer"
            )
        return body, self.images.locate(body, items) if self.images and items else []

    def _tokenization(self, kwargs: object, add_special_tokens: bool) -> Tokenization:
        keys = ("add_special_tokens", "truncate_prompt_tokens")
        given = checks.mapping("tokenization_kwargs", kwargs, keys)
        add = checks.boolean(keys[0], given.get(keys[0], add_special_tokens))
        keep = given.get(keys[1])
        if keep is not None:
            keep = self._max_length - 1 if keep == -1 else checks.integer(keys[1], keep, low=1)
        return Tokenization(add, keep)

    def _checked_ids(self, ids: Any) -> list[int]:
        listed = checks.items("a prompt", ids.tolist() if hasattr(ids, "tolist") else ids)
        if all(type(id_) is int and 0 <= id_ < self._vocab_size for id_ in listed):
            return listed
        return [checks.integer("a token id", id_, 0, self._vocab_size - 1) for id_ in listed]
