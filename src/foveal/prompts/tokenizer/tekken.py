"""Mistral's tekken.json, through mistral-common. It lays out a chat in code, with no template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from foveal.errors import InputError, ModelError
from foveal.hub.settings import Settings
from foveal.inputs import Message
from foveal.prompts.guard import unmarked
from foveal.prompts.tokenizer.base import Tokenizer, require_unicode
from foveal.utils import checks
from foveal.utils.extras import needs_extra


class TekkenTokenizer(Tokenizer):
    def __init__(self, path: Path, chat_template: str | None) -> None:
        try:
            from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
            from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
        except ModuleNotFoundError as error:
            raise ModelError(needs_extra(str(path), "mistral")) from error
        try:
            self._mistral: Any = MistralTokenizer.from_file(path)
        except Exception as error:  # mistral-common raises whatever fails first.
            raise ModelError(f"{path} cannot be read: {error!r}") from error
        instruct: Any = self._mistral.instruct_tokenizer
        self._tekken, self._keep_controls = instruct.tokenizer, SpecialTokenPolicy.KEEP
        if instruct.image_encoder:
            self.image_settings = Settings(asdict(self._tekken.image), path.name)
            instruct.image_encoder = _Placeholders(instruct.image_encoder.image_token)

        self._pieces: list[str] = self._tekken.vocab()
        controls = dict(enumerate(self._pieces[: self._tekken.num_special_tokens]))
        self._controls = {token: id_ for id_, token in controls.items()}
        self._control = re.compile(f"({'|'.join(map(re.escape, self._controls))})")
        names = ("bos", "eos", "pad", "unk")
        named_tokens = {f"{n}_token": controls[getattr(self._tekken, f"{n}_id")] for n in names}
        super().__init__(named_tokens, controls, chat_template, {})

    def encode_chat(
        self,
        conversation: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Tokenizes a chat. An image becomes one placeholder; typed control tokens stay text."""
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        try:
            messages = [_without_pixels(message) for message in conversation]
            require_unicode(json.dumps([messages, tools], ensure_ascii=False))
            request: Any = ChatCompletionRequest.from_openai(
                messages, [*map(dict, tools)] if tools else None, continue_final_message
            )
            return list(self._mistral.encode_chat_completion(request).tokens)
        except Exception as error:  # It raises its own errors, pydantic's and plain assertions.
            raise InputError(f"mistral-common refuses the conversation: {error}") from error

    def apply_chat_template(
        self, conversation: Sequence[Message], *, tokenize: bool = True, **variables: Any
    ) -> str | list[int]:
        if template := variables.pop("chat_template", None) or self.chat_template:
            variables["chat_template"] = template
            return super().apply_chat_template(conversation, tokenize=tokenize, **variables)
        # A user's turn ends in the token that asks for an answer, so there is no prompt to add.
        variables.pop("add_generation_prompt", None)
        given = checks.mapping("Tekken", variables, ("tools", "continue_final_message"))
        ids = self.encode_chat(conversation, **given)
        return ids if tokenize else self.decode(ids)

    def __len__(self) -> int:
        return len(self._pieces)

    def is_added(self, token_id: int) -> bool:
        return token_id in self._special

    def token_bytes(self, token_id: int) -> bytes:
        if token_id >= len(self):
            return b""
        return bytes(self._tekken.id_to_byte_piece(token_id, self._keep_controls))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = [self._tekken.bos_id] if add_special_tokens else []
        for number, piece in enumerate(self._control.split(text)):
            if number % 2:
                ids.append(self._controls[piece])
            elif piece:
                ids += self._tekken.encode(unmarked(piece), bos=False, eos=False)
        return ids

    def _decode(self, ids: list[int]) -> str:
        known = [id_ for id_ in ids if id_ < len(self)]
        return str(self._tekken.decode(known, self._keep_controls))

    def _id_of(self, token: str) -> int | None:
        return self._controls[token] if token in self._controls else self._ids.get(token)

    def _token_of(self, id_: int) -> str | None:
        return self._pieces[id_] if 0 <= id_ < len(self) else None

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: id_ for id_, piece in enumerate(self._pieces)}


class _Placeholders:
    """Replaces mistral-common's image encoder with one token, which `PromptMedia` expands."""

    def __init__(self, image_token: int) -> None:
        self.image_token = image_token

    def __call__(self, chunk: object) -> Any:
        from mistral_common.tokens.tokenizers.image import ImageEncoding

        return ImageEncoding(tokens=[self.image_token], image=np.empty(0))


def _without_pixels(message: Message) -> dict[str, Any]:
    content = message.get("content")
    if isinstance(content, list):
        image = {"type": "image_url", "image_url": {"url": ""}}
        content = [image if part["type"].startswith("image") else part for part in content] or None
    return {**message, "content": content}
