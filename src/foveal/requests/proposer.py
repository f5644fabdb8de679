"""Proposes draft tokens for a sequence from what followed its last few before."""

import itertools
from collections.abc import Sequence

from foveal.options import Speculation


class NgramProposer:
    def __init__(self, speculation: Speculation) -> None:
        self._speculation = speculation
        self._text = ""  # A character for each token, so that `rfind` does the search.

    def propose(self, token_ids: Sequence[int], most: int) -> list[int]:
        """The longest match wins, and then the latest. `token_ids` may only grow."""
        tokens, shortest, longest = self._speculation[:3]
        self._text = text = self._text + "".join(map(chr, token_ids[len(self._text) :]))
        following = ""
        for size in range(shortest, min(longest, len(text) - 1) + 1):
            if (start := text.rfind(text[-size:], 0, -1)) < 0:
                break
            following = text[start + size : start + size + tokens]
        # A match near the end is a repetition, which is likely to go on.
        return [*map(ord, itertools.islice(itertools.cycle(following), min(tokens, most)))]
