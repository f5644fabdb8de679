"""Random text of an exact length in tokens."""

import itertools
import re

import numpy as np

from foveal.errors import InputError
from foveal.prompts.tokenizer import Tokenizer

VOCABULARY = 4096  # This many words make every prompt unique, and are quick to find.
MAX_REPAIRS = 32
WORD_TWICE = re.compile(r" ?([^\W\d_]+) \1")


class Words:
    """The tokens that are whole words. A text of arbitrary tokens encodes to other tokens."""

    def __init__(self, tokenizer: Tokenizer, rng: np.random.Generator) -> None:
        self._tokenizer = tokenizer
        self._rng = rng
        words = filter(self._is_word, rng.permutation(len(tokenizer)).tolist())
        self._ids = np.array(list(itertools.islice(words, VOCABULARY)))
        if len(self._ids) < 2:
            raise InputError("the tokenizer has too few whole words to make random prompts from")

    def draw(self, count: int) -> list[int]:
        ids: list[int] = self._rng.choice(self._ids, count).tolist()
        return ids

    def text(self, start: list[int], length: int) -> str:
        """Makes a text that begins with the tokens `start`, and encodes to `length` tokens."""
        ids = start
        for _ in range(MAX_REPAIRS):  # A few vocabularies have tokens that span words.
            text = self._tokenizer.decode(ids[:length] + self.draw(max(0, length - len(ids))))
            ids = self._tokenizer.encode(text, add_special_tokens=False)
            if len(ids) == length:
                return text
        raise InputError(f"no random text was found that the tokenizer makes {length} tokens of")

    def _is_word(self, id_: int) -> bool:
        # The token is decoded twice, because some decoders drop the space that starts a text.
        text = self._tokenizer.decode([id_, id_])
        return (
            not self._tokenizer.is_added(id_)
            and WORD_TWICE.fullmatch(text) is not None
            and self._tokenizer.encode(text, add_special_tokens=False) == [id_, id_]
        )
