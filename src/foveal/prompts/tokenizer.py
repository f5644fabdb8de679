"""A checkpoint's tokenizer.json, with the few methods of transformers' that scripts call."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from foveal.errors import InputError, ModelError
from foveal.inputs import Message
from foveal.prompts.guard import MARK, Guard
from foveal.prompts.template import ChatTemplate, read_chat_template
from foveal.weights.settings import Settings

NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        config = Settings.read(folder / "tokenizer_config.json", required=False)
        self._backend = _load_backend(folder, config)
        self._added = self._backend.get_added_tokens_decoder()
        self.named_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name in NAMED_TOKENS
            if (token := config.values.get(name))
        }
        self.bos_token = self.named_tokens.get("bos_token")
        self.eos_token = self.named_tokens.get("eos_token")
        self.pad_token = self.named_tokens.get("pad_token")
        self.bos_token_id = self._backend.token_to_id(self.bos_token or "")
        self.eos_token_id = self._backend.token_to_id(self.eos_token or "")
        self.pad_token_id = self._backend.token_to_id(self.pad_token or "")
        self._special_ids = {id_ for id_, token in self._added.items() if token.special}
        self.all_special_ids = sorted(self._special_ids)
        self.all_special_tokens = [self._added[id_].content for id_ in self.all_special_ids]
        self.chat_template = chat_template or read_chat_template(folder, config)

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text has a lone surrogate at character {error.start}") from None
        backend = self._unmarking_backend if MARK in text else self._backend
        return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: Sequence[int] | int, skip_special_tokens: bool = False) -> str:
        """Ids beyond the tokenizer's vocabulary have no text."""
        ids = [token_ids] if isinstance(token_ids, int) else list(token_ids)
        if skip_special_tokens:  # The library misses those that its normalizer has changed.
            ids = [id_ for id_ in ids if id_ not in self._special_ids]
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        lookup = self._backend.token_to_id
        return lookup(tokens) if isinstance(tokens, str) else [lookup(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        lookup = self._backend.id_to_token
        return lookup(ids) if isinstance(ids, int) else [lookup(id_) for id_ in ids]

    def is_added(self, token_id: int) -> bool:
        return token_id in self._added

    def template(self, source: str | None = None) -> ChatTemplate:
        return ChatTemplate(source or self.chat_template, self.named_tokens)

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
        text = self.template(chat_template).render(
            conversation, add_generation_prompt=add_generation_prompt, **variables
        )
        return self.encode(text, add_special_tokens=False) if tokenize else text

    def guard(self, *placeholders: str) -> Guard:
        return Guard([*self.all_special_tokens, *self.named_tokens.values(), *placeholders])

    @cached_property
    def _unmarking_backend(self) -> tokenizers.Tokenizer:
        """Finds special tokens first, then deletes the guard's marks, then tokenizes the rest."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        steps = [tokenizers.normalizers.Replace(MARK, ""), backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s is not None])
        # A token that is matched after normalizing would be whole again by then.
        late = [token for token in self._added.values() if token.normalized]
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    token.content,
                    **{flag: getattr(token, flag) for flag in TOKEN_FLAGS} | {"normalized": False},
                )
                for token in late
            ]
        )
        return backend


def _load_backend(folder: Path, config: Settings) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise ModelError(f"{folder} has no tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"{path} cannot be read: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    listed = config.section("added_tokens_decoder").values
    for id_ in sorted(listed, key=int):
        if backend.token_to_id(content := listed[id_]["content"]) is None:
            flags = {flag: listed[id_][flag] for flag in TOKEN_FLAGS if flag in listed[id_]}
            backend.add_tokens([tokenizers.AddedToken(content, **flags)])
    if config.get("tokenizer_class", "").removesuffix("Fast") == "GPT2Tokenizer":
        # transformers 5, and so vLLM, takes this from the class and ignores the file. SmolLM2's
        # file also isolates digits, which splits the whitespace before a number differently.
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
            add_prefix_space=config.get("add_prefix_space", False)
        )
    return backend
