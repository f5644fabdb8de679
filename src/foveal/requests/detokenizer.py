"""Turns a stream of tokens into a stream of text."""

from collections.abc import Sequence

from foveal.prompts.tokenizer import Tokenizer

MAX_CONTEXT_TOKENS = 8
REPLACEMENT = "\ufffd"


def overlap(text: str, marker: str) -> int:
    """How much of the text's end could still turn out to begin the marker."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after a few before it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._joins_added = not (skip_special_tokens or spaces_between_special_tokens)
        self._held: list[int] = []  # Tokens that end inside a character.
        for length in range(1, MAX_CONTEXT_TOKENS + 1):
            self._set_context(list(prompt_ids[-length:]))
            if self._context_text and REPLACEMENT not in self._context_text:
                break
        else:  # The prompt ends inside a character, or has no text.
            self._set_context([])

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if self._tokenizer.is_context_free and not self._held:
            text = self._tokenizer.text_of(token, self._skip)
            if text and REPLACEMENT not in text:
                self._context, self._context_text = [token], text
                return text
        self._held.append(token)
        text = self._held_text()
        return "" if text.endswith(REPLACEMENT) else self._emit(text)

    def flush(self) -> str:
        """Whatever was held back, with U+FFFD for an unfinished character."""
        return self._emit(self._held_text()) if self._held else ""

    def _held_text(self) -> str:
        ids = self._context + self._held
        if self._joins_added and len(ids) > 1 and all(map(self._tokenizer.is_added, ids[-2:])):
            return self._tokenizer.decode(self._held)
        text = self._tokenizer.decode(ids, self._skip)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte fallback decodes a run of bytes as a whole, so one bad byte spoils the context too.
        return self._tokenizer.decode(self._held, self._skip)

    def _emit(self, text: str) -> str:
        # A skipped token has no text, and would leave the next one looking like the first.
        if text:
            self._set_context(self._held)
        self._held = []
        return text

    def _set_context(self, ids: list[int]) -> None:
        self._context, tokenizer = ids, self._tokenizer
        if len(ids) == 1:
            self._context_text = tokenizer.text_of(ids[0], self._skip)
        else:
            self._context_text = tokenizer.decode(ids, self._skip)
