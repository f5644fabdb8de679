"""Proposes what followed a sequence's last few tokens where they occurred before."""

import itertools

from foveal.engine.speculation.speculator import Counts, Drafts, DrawAfter, Proposer
from foveal.scheduler.sequence import Sequence


class NgramProposer(Proposer):
    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(shortest, longest + 1)
        # A character for each token, so that `rfind` does the search.
        self._texts: dict[Sequence, str] = {}

    def propose(self, counts: Counts, draw_after: DrawAfter) -> Drafts:
        return {sequence: self._look_up(sequence, count) for sequence, count in counts.items()}

    def remove(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)

    def _look_up(self, sequence: Sequence, count: int) -> list[int]:
        """The longest match wins, and then the latest."""
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, sequence.token_ids[len(text) :]))
        following = ""
        for size in self._sizes:
            if (start := text.rfind(text[-size:], 0, -1)) < 0:
                break
            following = text[start + size : start + size + count]
        # A match near the end is a repetition, which is likely to go on.
        return [*map(ord, itertools.islice(itertools.cycle(following), count))]
