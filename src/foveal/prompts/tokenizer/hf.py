"""A tokenizer that Hugging Face's library runs."""

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import tokenizers
from tokenizers import decoders, normalizers

from foveal.prompts.guard import MARK
from foveal.prompts.tokenizer.base import Tokenizer
from foveal.prompts.tokenizer.hf_files import TOKEN_FLAGS, is_byte_level

LONG_TEXT = 1 << 14
# Every thread has a cache of its own, which the library's default lets grow to 12 MB.
CACHED_WORDS = 500

# Byte-level vocabularies spell each byte that Latin-1 cannot print as a letter from U+0100 on.
BYTE_OF_LETTER = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


class HFTokenizer(Tokenizer):
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        chat_template: str | None,
        templates: Mapping[str, str],
    ) -> None:
        self._backend = backend
        # The library has no other way to bound the cache of a tokenizer that it read from a file.
        if resize := getattr(self._backend.model, "_resize_cache", None):
            resize(CACHED_WORDS)
        self._is_byte_level = is_byte_level(self._backend)
        self.is_context_free = isinstance(backend.decoder, decoders.ByteLevel)
        self._added = self._backend.get_added_tokens_decoder()
        if not any(token.normalized for token in self._added.values()):
            # Usually the tokenizer itself can delete the marks. Copying it would hold the GIL.
            self._unmarking_backend = _unmarking(self._backend)
        special = {id_: token.content for id_, token in self._added.items() if token.special}
        super().__init__(named_tokens, special, chat_template, templates)

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def is_added(self, token_id: int) -> bool:
        return token_id in self._added

    def token_bytes(self, token_id: int) -> bytes:
        piece = self._token_of(token_id) or ""
        if self._is_byte_level:
            if token_id in self._added:
                return piece.encode()
            return piece.translate(BYTE_OF_LETTER).encode("latin-1", "replace")
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return (piece if token_id in self._special else piece.replace("▁", " ")).encode()

    def frame(self, texts: int) -> list[tuple[int | None, int]]:
        probe = self._backend.encode("a", "a" if texts == 2 else None)
        tokens = zip(probe.ids, probe.type_ids, probe.sequence_ids, strict=True)
        frame: list[tuple[int | None, int]] = []
        for text, run in groupby(tokens, key=itemgetter(2)):
            found = [(id_, type_) for id_, type_, _ in run]
            frame += found if text is None else [(None, found[0][1])]
        return frame

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        backend = self._unmarking_backend if MARK in text else self._backend
        if len(text) > LONG_TEXT:  # Only the batch call releases the GIL.
            return list(backend.encode_batch_fast([text], False, add_special_tokens)[0].ids)
        return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def _decode(self, ids: list[int]) -> str:
        # The library's skip_special_tokens misses the tokens that its normalizer has changed.
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _id_of(self, token: str) -> int | None:
        id_: int | None = self._backend.token_to_id(token)
        return id_

    def _token_of(self, id_: int) -> str | None:
        added = self._added.get(id_)
        token: str | None = added.content if added else self._backend.id_to_token(id_)
        return token

    @cached_property
    def _unmarking_backend(self) -> tokenizers.Tokenizer:
        backend = _unmarking(tokenizers.Tokenizer.from_str(self._backend.to_str()))
        backend.encode_special_tokens = self._backend.encode_special_tokens
        # A token matched after normalization would have lost its mark, so it is matched before.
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


def _unmarking(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    steps = [normalizers.Replace(MARK, ""), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return backend
