"""Keeps special tokens that a user typed from being read as tokens.

The prompt must be tokenized whole, since tokenizing its pieces changes the ids. So a mark goes
inside each special token in the user's text, and the tokenizer deletes the marks once it has looked
for special tokens.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

# Noncharacters, which Unicode sets aside for a program's internal use.
MARK = "\ufdd0\ufdef\ufdd7\ufde3"


class Guard:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = sorted({token for token in tokens if len(token) > 1})
        # The regex tests the first character first, which spares most positions a thousand tries.
        first, whole = (
            "|".join(map(re.escape, texts)) or "(?!)"
            for texts in ({token[0] for token in self._tokens}, self._tokens)
        )
        # Matching ignores case, since a template may change the case of the text.
        self._whole = re.compile(f"(?={first})(?={whole})(.)", re.S | re.I)
        self._beginnings = {t[:n].casefold() for t in self._tokens for n in range(1, len(t))}
        self._longest = max(map(len, self._tokens), default=0)

    def protect(self, value: Any) -> Any:
        """Copies a string, or a structure of strings, with a mark inside each special token."""
        if isinstance(value, str):
            return self._protect_end(self._whole.sub(rf"\1{MARK}", value))
        if isinstance(value, Mapping):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.protect(item) for item in value]
        return value

    def tokens_in(self, text: str) -> set[str]:
        return {token for token in self._tokens if token in text}

    def _protect_end(self, text: str) -> str:
        """Marks a partial special token at the end, which the next part's text could complete."""
        end = len(text.rstrip())
        for start in range(end - 1, max(end - self._longest, -1), -1):
            if text[start:end].casefold() in self._beginnings:
                return text[: start + 1] + MARK + text[start + 1 :]
        return text


def unmarked(text: str) -> str:
    return text.replace(MARK, "")
