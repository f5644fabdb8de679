"""Prompts for a model that embeds or scores, made as sentence-transformers makes them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from foveal.errors import InputError
from foveal.inputs import Message
from foveal.models.pooling import Pooling
from foveal.prompts.chat import ChatOptions
from foveal.prompts.length import overflow, require_bounded, require_may_fit
from foveal.prompts.multimodal.media import PromptMedia
from foveal.prompts.processor import Prompt, PromptProcessor
from foveal.prompts.tokenizer import Tokenizer
from foveal.utils import checks


class PoolingPrompts(PromptProcessor):
    """A prompt may fill the context. One that is cut loses its end, but not its special tokens."""

    ANSWER_TOKENS = 0

    def __init__(
        self,
        tokenizer: Tokenizer,
        media: PromptMedia | None,
        vocab_size: int,
        max_length: int,
        pooling: Pooling,
    ) -> None:
        super().__init__(tokenizer, media, vocab_size, max_length)
        self.pooling = pooling
        self._single, self._pair = tokenizer.frame(1), tokenizer.frame(2)
        ids = [id_ for id_, _ in self._single]
        self._opening, self._closing = ids[: ids.index(None)], ids[ids.index(None) + 1 :]

    def from_prompt(
        self,
        prompt: object,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """A plain text gets the model's own prompt and template. Any other is taken as it is."""
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if isinstance(fields, Mapping) and self._is_plain(fields):
            text, salt = (
                fields["prompt"],
                checks.string("cache_salt", fields.get("cache_salt") or ""),
            )
            if self.pooling.is_chat:
                messages = [{"role": "user", "content": text}]
                return self.from_chat(
                    messages, self.chat_options, mm_processor_kwargs, tokenization_kwargs, salt
                )
            prompt = {**fields, "prompt": self.pooling.prompt + text}
        return super().from_prompt(prompt, mm_processor_kwargs, tokenization_kwargs)

    def from_chat(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str = "",
    ) -> Prompt:
        """The model's own prompt is the system message, unless the chat has one."""
        roles = [
            checks.mapping("a message", m).get("role") for m in checks.items("messages", messages)
        ]
        if self.pooling.prompt and roles and roles[0] not in ("system", "developer"):
            messages = [{"role": "system", "content": self.pooling.prompt}, *messages]
        return super().from_chat(
            messages, options, mm_processor_kwargs, tokenization_kwargs, cache_salt
        )

    def from_pair(
        self, query: object, document: object, tokenization_kwargs: Mapping[str, Any] | None = None
    ) -> Prompt:
        """A cross-encoder's input. A special token that is typed in either text stays text."""
        texts = [
            self.pooling.prompt + checks.string("a query", query),
            checks.string("a document", document),
        ]
        add_special_tokens, keep = self._tokenization(tokenization_kwargs, add_special_tokens=True)
        checks.one_of("for a pair, add_special_tokens", add_special_tokens, [True])
        require_bounded(texts)
        for text in texts if keep is None else ():
            require_may_fit(text, self.tokenizer.encode, self._max_length, self._too_long)
        first, second = (self._encode(self._guard.protect(text), False) for text in texts)
        if keep is not None:
            first, second = _longest_first(first, second, self._room(keep, len(self._pair) - 2))
        ids: list[int] = []
        types: list[int] = []
        own = iter((first, second))
        for id_, type_ in self._pair:
            ids += next(own) if id_ is None else [id_]
            types += [type_] * (len(ids) - len(types))
        if len(ids) > self._max_length:
            raise self._too_long(len(ids))
        return Prompt(None, self._checked_ids(ids), token_types=types)

    @property
    def chat_options(self) -> ChatOptions:
        return ChatOptions(add_generation_prompt=self.pooling.adds_generation_prompt)

    def require_cut(self, keep: int) -> None:
        """Raises unless a prompt that is cut to `keep` fits, and has room for some text."""
        if keep != -1:
            frame = self._pair if self.pooling.is_cross_encoder else self._single
            checks.integer("truncate_prompt_tokens", keep, len(frame), self._max_length)

    def lacks_special_tokens(self, ids: Sequence[int]) -> bool:
        """Whether these cannot be the ids that the model's tokenizer gives for a text."""
        ends = [*ids[: len(self._opening)], *ids[len(ids) - len(self._closing) :]]
        return ends != self._opening + self._closing

    @cached_property
    def _guard(self) -> Any:
        return self.tokenizer.guard()

    def _is_plain(self, fields: Mapping[str, Any]) -> bool:
        """A text that has the template's tokens in it has been through the template."""
        text = fields.get("prompt")
        if not isinstance(text, str) or any(
            fields[k] for k in fields.keys() - {"prompt", "cache_salt"}
        ):
            return False
        return not (self.pooling.is_chat and self._guard.tokens_in(text))

    def _encode(self, text: str, add_special_tokens: bool | None) -> list[int]:
        if add_special_tokens is None and self._closing:  # Pooling counts on these tokens.
            add_special_tokens = True
        return super()._encode(
            text.lower() if self.pooling.lowers_case else text, add_special_tokens
        )

    def _truncated(self, ids: list[int], keep: int) -> list[int]:
        if self.lacks_special_tokens(ids):
            return ids[:keep]
        end = len(self._opening) + self._room(keep, len(self._single) - 1)
        return ids[:end] + ids[len(ids) - len(self._closing) :]

    def _room(self, keep: int, special_tokens: int) -> int:
        return checks.integer("truncate_prompt_tokens", keep, special_tokens + 1) - special_tokens

    def _too_long(self, count: object) -> InputError:
        return overflow(
            self._max_length,
            f"the input has {count} tokens. Shorten it, or set truncate_prompt_tokens to -1",
        )


def _longest_first(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """The shorter text keeps up to half of the room, and the longer one gets the rest."""
    shorter = min(len(first), len(second), room // 2)
    if len(first) <= len(second):
        return first[:shorter], second[: room - shorter]
    return first[: room - shorter], second[:shorter]
