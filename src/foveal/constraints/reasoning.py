"""Qwen3's reasoning format: a thought between <think> and </think>, and then the answer."""

import json
from collections.abc import Sequence
from typing import Literal

from foveal.prompts.tokenizer import Tokenizer

OPEN, CLOSE = "<think>", "</think>"
ANY_TEXT = "/(?s:.*)/"
PROMPT_END_TOKENS = 16

# Where a prompt leaves the model: inside a thought, past one, or free to start one.
Thought = Literal["open", "closed", "possible"]


def lark_literal(tokenizer: Tokenizer, text: str) -> str:
    """Returns a Lark term for `text`. A special token is matched by id, never by spelling."""
    if text in tokenizer.all_special_tokens:
        return f"<[{tokenizer.convert_tokens_to_ids(text)}]>"
    return json.dumps(text)


def lark_text_up_to(rule: str, marker: str) -> str:
    """Returns a Lark rule that matches any text up to and including the first `marker`."""
    return f"{rule}{'' if marker.startswith('<') else '[lazy]'}: {ANY_TEXT} {marker}"


class Reasoning:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def thought(self, prompt_ids: Sequence[int]) -> Thought:
        end = self._tokenizer.decode(prompt_ids[-PROMPT_END_TOKENS:]).rstrip()
        return "open" if end.endswith(OPEN) else "closed" if end.endswith(CLOSE) else "possible"

    def prelude(self, prompt_ids: Sequence[int]) -> str | None:
        """Returns a grammar that lets the model finish its thought before the constraint."""
        if (thought := self.thought(prompt_ids)) == "closed":
            return None
        opener, closer = (lark_literal(self._tokenizer, text) for text in (OPEN, CLOSE))
        rest = r'thought "\n\n"'
        start = rest if thought == "open" else f"({opener} {rest})?"
        return f"start: {start} @answer\n{lark_text_up_to('thought', closer)}"
