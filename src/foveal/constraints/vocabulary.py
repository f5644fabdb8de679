"""A tokenizer, as llguidance sees one."""

from collections.abc import Collection

import llguidance

from foveal.errors import InputError
from foveal.prompts.tokenizer import Tokenizer


def vocabulary(tokenizer: Tokenizer, size: int, eos_ids: Collection[int]) -> llguidance.LLTokenizer:
    if not eos_ids:
        raise InputError("this model has no end token, so its output cannot be constrained")
    wrapped = llguidance.TokenizerWrapper(_Tokens(tokenizer, size, eos_ids))
    return llguidance.LLTokenizer(wrapped, eos_token=sorted(eos_ids))


class _Tokens:
    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(eos_ids)
        self.tokens = [tokenizer.token_bytes(id_) for id_ in range(size)]
        self._special = {*tokenizer.all_special_ids, *eos_ids}
        self.special_token_ids = sorted(self._special)
        self._single = {t[0]: id_ for id_, t in enumerate(self.tokens) if len(t) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text that a grammar forces, as the model would expect to see it."""
        # SentencePiece puts a space before a text, but not before its second line.
        for before in (b"", b"\n"):
            ids = self._tokenizer.encode((before + text).decode(), add_special_tokens=False)
            if self._special.isdisjoint(ids) and max(ids, default=0) < len(self.tokens):
                for start in range(3):
                    if b"".join(self.tokens[id_] for id_ in ids[start:]) == text:
                        return ids[start:]
        return [self._single[byte] for byte in text if byte in self._single]
