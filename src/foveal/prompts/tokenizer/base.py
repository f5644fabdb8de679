"""The base class of tokenizers, with the few methods of transformers' that scripts call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from foveal.errors import InputError
from foveal.hub.settings import Settings
from foveal.inputs import Message
from foveal.prompts.guard import Guard
from foveal.prompts.template import DEFAULT, ChatTemplate


class Tokenizer(ABC):
    image_settings = Settings({}, "the tokenizer")
    is_context_free = False  # Whether a token of whole characters has the same text everywhere.
    opening: Sequence[Message] = ()  # Turns of text that a model puts before every chat.

    def __init__(
        self,
        named_tokens: Mapping[str, str],
        special: Mapping[int, str],
        chat_template: str | None,
        templates: Mapping[str, str],
    ) -> None:
        """`chat_template` is the user's choice, and `templates` are the checkpoint's, by name."""
        self.named_tokens = named_tokens
        self.bos_token = named_tokens.get("bos_token")
        self.eos_token = named_tokens.get("eos_token")
        self.pad_token = named_tokens.get("pad_token")
        self.bos_token_id = self._id_of(self.bos_token or "")
        self.eos_token_id = self._id_of(self.eos_token or "")
        self.pad_token_id = self._id_of(self.pad_token or "")
        self._special = special
        self._texts: dict[int, str] = {}
        self.all_special_ids = sorted(special)
        self.all_special_tokens = [special[id_] for id_ in self.all_special_ids]
        self.templates = templates
        self._is_template_chosen = bool(chat_template)
        self.chat_template = templates.get(chat_template or DEFAULT, chat_template)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        require_unicode(text)
        return self._encode(text, add_special_tokens)

    def decode(self, token_ids: Sequence[int] | int, skip_special_tokens: bool = False) -> str:
        """Ids beyond the tokenizer's vocabulary have no text."""
        ids = [token_ids] if isinstance(token_ids, int) else list(token_ids)
        if skip_special_tokens:
            ids = [id_ for id_ in ids if id_ not in self._special]
        return self._decode(ids)

    def text_of(self, token_id: int, skip_special_tokens: bool = False) -> str:
        """The same as `decode`, from a cache."""
        if skip_special_tokens and token_id in self._special:
            return ""
        if (text := self._texts.get(token_id)) is None:
            text = self._texts[token_id] = self._decode([token_id])
        return text

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        return self._id_of(tokens) if isinstance(tokens, str) else [*map(self._id_of, tokens)]

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        return self._token_of(ids) if isinstance(ids, int) else [*map(self._token_of, ids)]

    def added_token_id(self, token: str) -> int | None:
        """Returns the token's id if it is an added token, which is matched anywhere in a text."""
        id_ = self._id_of(token)
        return id_ if id_ is not None and self.is_added(id_) else None

    def template(self, source: str | None = None, tools: object = None) -> ChatTemplate:
        """`source` is a template, its path or its name. With tools, `tool_use` is the default."""
        if not source and tools is not None and not self._is_template_chosen:
            source = self.templates.get("tool_use")
        source = self.templates.get(source, source) if source else self.chat_template
        if not source and self.templates:
            names = ", ".join(self.templates)
            raise InputError(f"this model has no default chat template: name one of {names}")
        return ChatTemplate(source, self.named_tokens)

    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        chat_template: str | None = None,
        **variables: Any,
    ) -> str | list[int]:
        """Renders as transformers does. Unlike `LLM.chat`, it does not guard the messages' text."""
        text = self.template(chat_template, variables.get("tools")).render(
            conversation, add_generation_prompt=add_generation_prompt, **variables
        )
        return self.encode(text, add_special_tokens=False) if tokenize else text

    def frame(self, texts: int) -> list[tuple[int | None, int]]:
        """The special tokens around one text or a pair, with their types. None is a text."""
        return [*((id_, 0) for id_ in self.encode("")), *[(None, 0)] * texts]

    def guard(self, *placeholders: str) -> Guard:
        return Guard([*self.all_special_tokens, *self.named_tokens.values(), *placeholders])

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def is_added(self, token_id: int) -> bool: ...

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's bytes, which may be part of a character. An unknown id has none."""

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Finds special tokens first, then deletes the guard's marks, then tokenizes the rest."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _id_of(self, token: str) -> int | None: ...

    @abstractmethod
    def _token_of(self, id_: int) -> str | None: ...


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text has a lone surrogate at character {error.start}") from None
