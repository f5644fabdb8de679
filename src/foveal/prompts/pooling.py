"""Prompts for a model that embeds or scores, made as sentence-transformers makes them."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from foveal.errors import InputError
from foveal.inputs import Message
from foveal.models.pooling import Pooling
from foveal.prompts.chat import ChatOptions
from foveal.prompts.length import overflow, overflowing_start, require_bounded
from foveal.prompts.multimodal.media import PromptMedia
from foveal.prompts.processor import Prompt, PromptProcessor
from foveal.prompts.tokenizer import Tokenizer
from foveal.utils import checks

# What models and clients call the prompt of each side, in the order in which they are looked for.
QUERY_NAMES = ("query", "search_query", "retrieval.query")
DOCUMENT_NAMES = ("document", "passage", "corpus", "search_document", "retrieval.passage")
UNUSED = re.compile(r"\[unused\d+\]")  # BERT's vocabulary has about a thousand such gaps.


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
        self._needs_prompt = False  # Whether a request has named the prompt.
        self._named: dict[str, PoolingPrompts] = {}

    def with_prompt(self, name: str) -> "PoolingPrompts":
        """Returns a processor with this prompt of the model's in the place of its default one."""
        if (prompt := _named_prompt(self.pooling.prompts, name)) not in self._named:
            named = copy.copy(self)
            named.pooling, named._needs_prompt = replace(self.pooling, prompt=prompt), bool(prompt)
            self._named[prompt] = named
        return self._named[prompt]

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
            if self._tokenization(tokenization_kwargs, None).keep is not None:
                text = self._needed(text)
            if self.pooling.is_chat:
                messages = [{"role": "user", "content": text}]
                return self.from_chat(
                    messages, self.chat_options, mm_processor_kwargs, tokenization_kwargs, salt
                )
            prompt = {**fields, "prompt": self.pooling.prompt + text}
        elif self._needs_prompt:
            raise InputError("a named prompt goes only before plain text, which this is not")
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
        elif self._needs_prompt:
            raise InputError("the chat has a system message, so a named prompt has no place")
        return super().from_chat(
            messages, options, mm_processor_kwargs, tokenization_kwargs, cache_salt
        )

    def half_of_pair(
        self, text: str, most: int, tokenization_kwargs: Mapping[str, Any] | None
    ) -> list[int]:
        """A query's or a document's tokens, up to `most` unless that is 0. A special token that is
        typed in it stays text."""
        if most or self._tokenization(tokenization_kwargs, True).keep is not None:
            text = self._needed(text)
        else:
            require_bounded(text)
            self._require_may_fit(text)
        return self._encode(self._guard.protect(text), False)[: most or None]

    def from_pair(
        self,
        first: list[int],
        second: list[int],
        tokenization_kwargs: Mapping[str, Any] | None,
        cache_salt: str,
    ) -> Prompt:
        """A cross-encoder's input, from its two halves."""
        add_special_tokens, keep = self._tokenization(tokenization_kwargs, add_special_tokens=True)
        checks.one_of("for a pair, add_special_tokens", add_special_tokens, [True])
        if keep is not None:
            first, second = longest_first(first, second, self._room(keep, len(self._pair) - 2))
        ids: list[int] = []
        types: list[int] = []
        own = iter((first, second))
        for id_, type_ in self._pair:
            ids += next(own) if id_ is None else [id_]
            types += [type_] * (len(ids) - len(types))
        if len(ids) > self._max_length:
            raise self._too_long(len(ids))
        return Prompt(None, self._checked_ids(ids), cache_salt=cache_salt, token_types=types)

    @property
    def chat_options(self) -> ChatOptions:
        return ChatOptions(add_generation_prompt=self.pooling.adds_generation_prompt)

    def require_cut(self, keep: int) -> None:
        """Raises unless a prompt that is cut to `keep` fits, and has room for some text."""
        if keep != -1:
            frame = self._pair if self.pooling.is_cross_encoder else self._single
            checks.integer("truncate_prompt_tokens", keep, len(frame), self._max_length)

    def limited(self, tokenization_kwargs: Mapping[str, Any] | None, most: int) -> dict[str, Any]:
        """Also cuts a text to `most` tokens of its own, unless that is 0."""
        kwargs = dict(tokenization_kwargs or {})
        if most:
            most += len(self._probes[0]) - len(self._encode("a", False))
            keep = self._tokenization(kwargs, None).keep
            kwargs["truncate_prompt_tokens"] = min(most, keep or most)
        return kwargs

    @property
    def adds_special_tokens(self) -> bool:
        return bool(self._opening or self._closing)

    def has_foreign_id(self, ids: list[int]) -> bool:
        """Whether there is one that the model's tokenizer gives for no text at all."""
        tokenizer = self.tokenizer
        return any(
            not 0 <= id_ < self._vocab_size
            or (
                UNUSED.fullmatch(tokenizer.convert_ids_to_tokens(id_) or "")
                and not tokenizer.is_added(id_)
            )
            for id_ in set(ids)
        )

    def has_special_tokens(self, ids: Sequence[int]) -> bool:
        """Whether these have all that the model's tokenizer puts around a text."""
        ends = [*ids[: len(self._opening)], *ids[len(ids) - len(self._closing) :]]
        return ends == self._opening + self._closing

    @cached_property
    def _guard(self) -> Any:
        return self.tokenizer.guard()

    @cached_property
    def _probes(self) -> list[list[int]]:
        """The prompts of two short texts, which show what the model puts around any."""
        return [self.for_counting().from_prompt(text).token_ids for text in "ab"]

    def _needed(self, text: str) -> str:
        """Of a huge text that will be cut, only the start is worth tokenizing."""
        require_bounded(text)
        start = overflowing_start(text, lambda piece: self._encode(piece, False), self._max_length)
        return text[: start.characters] if start else text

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
        """A template's end stays too, since its last token is the one that is pooled."""
        if not self.has_special_tokens(ids):
            return ids[:keep]
        kept = _common_end(ids, *self._probes) if self.pooling.is_chat else len(self._closing)
        end = len(self._opening) + self._room(keep, len(self._opening) + kept)
        return ids[:end] + ids[len(ids) - kept :]

    def _room(self, keep: int, special_tokens: int) -> int:
        return checks.integer("truncate_prompt_tokens", keep, special_tokens + 1) - special_tokens

    def _too_long(self, count: object) -> InputError:
        return overflow(
            self._max_length,
            f"the input has {count} tokens. Shorten it, or set truncate_prompt_tokens to -1 to cut "
            "it. For every text of a server or a job, that is --truncate-prompt-tokens -1",
        )


def _named_prompt(prompts: Mapping[str, str], name: str) -> str:
    """As in sentence-transformers, if only one side has a prompt, the other's is empty."""
    side = next((names for names in (QUERY_NAMES, DOCUMENT_NAMES) if name in names), ())
    for known in (name, *side):
        if known in prompts:
            return prompts[known]
    if side and prompts.keys() & {*QUERY_NAMES, *DOCUMENT_NAMES}:
        return ""
    raise InputError(
        f"this model has no prompt named {name[:200]!r} (it has: {', '.join(prompts) or 'none'}). "
        "Leave out prompt_name, input_type and task, or give it prompts, which may be empty: "
        """--pooler-config '{"prompts": {"query": "query: ", "document": "passage: "}}'"""
    )


def _common_end(*prompts: list[int]) -> int:
    """The number of tokens that all end with."""
    columns = zip(*map(reversed, prompts), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def longest_first(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """The shorter text keeps up to half of the room, and the longer one gets the rest."""
    shorter = min(len(first), len(second), room // 2)
    if len(first) <= len(second):
        return first[:shorter], second[: room - shorter]
    return first[: room - shorter], second[:shorter]
