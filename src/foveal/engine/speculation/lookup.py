"""Proposes what costs nothing to know: text that was seen before, and what a grammar forces.

Texts are strings with a character for each token, so that `find` and `rfind` do the searching.
"""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import NamedTuple

from foveal.engine.speculation.estimates import Kind
from foveal.engine.speculation.proposer import Draft, Proposer
from foveal.scheduler.sequence import Sequence

OWN, PREDICTION, EARLIER = "own", "prediction", "earlier"
# For a match of each size, the chance of its next token: anywhere, and near the latest long match.
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
ANYWHERE = (0.12, 0.28, 0.42, 0.55, 0.68, 0.78, 0.86, 0.9, 0.93, 0.95)
NEARBY = (0.3, 0.55, 0.7, 0.8, 0.86, 0.9, 0.92, 0.94, 0.95, 0.96)
KINDS = {
    (source, is_near): [
        Kind(source, -n if is_near else n, p) for n, p in zip(SIZES, own, strict=True)
    ]
    for source in (OWN, PREDICTION, EARLIER)
    for is_near, own in enumerate((ANYWHERE, NEARBY))
}
FORCED = Kind("grammar", 0, 0.97)

NEAR_TOKENS = 64  # An edit seldom leaves out more.
LONG_MATCH = 4  # A shorter one does not move the place.
SURE_MATCH = 12  # With one as long at the place, no other is looked for.
EARLIER_TOKENS, MOST_CLIENTS = 1 << 15, 64
OPENING_TOKENS = 4  # The end of a prompt is kept with its answer, to find the answer's start by.


class Match(NamedTuple):
    source: str
    is_near: bool
    size: int
    end: int


@dataclass
class _Texts:
    """What one sequence may copy from, and its place: where it has lately been copying."""

    sources: dict[str, str]
    source: str | None = None
    place: int = 0
    aligned: int = 0  # The sequence's length when it was at that place.


class LookupProposer(Proposer):
    def __init__(self, sizes: Items[int] = SIZES, keeps_answers: bool = True) -> None:
        """`sizes` are the lengths of match to try, in all texts but a prediction."""
        self._sizes, self._keeps_answers = sizes, keeps_answers
        self._texts: dict[Sequence, _Texts] = {}
        self._answers: dict[str, str] = {}  # By salt. The one that was added to last comes last.

    def extend(self, drafts: Items[Draft]) -> None:
        for draft in drafts:
            texts = self._texts_of(draft)
            self._add_forced(draft)
            self._add_match(draft, texts)
            while self._add_forced(draft):
                self._add_match(draft, texts)

    def remove(self, sequence: Sequence, prompt_tokens: int) -> None:
        self._texts.pop(sequence, None)
        if self._keeps_answers:
            answer = _text(sequence.token_ids[max(0, prompt_tokens - OPENING_TOKENS) :])
            earlier = self._answers.pop(sequence.salt, "")
            self._answers[sequence.salt] = (earlier + answer)[-EARLIER_TOKENS:]
            if len(self._answers) > MOST_CLIENTS:
                del self._answers[next(iter(self._answers))]

    def forget_prefixes(self) -> None:
        self._answers.clear()

    def _texts_of(self, draft: Draft) -> _Texts:
        sequence = draft.sequence
        if not (texts := self._texts.get(sequence)):
            prediction, earlier = _text(draft.request.prediction), self._answers.get(sequence.salt)
            texts = _Texts({PREDICTION: prediction, OWN: "", EARLIER: earlier or ""})
            if prediction:
                texts.source, texts.aligned = PREDICTION, len(draft.request.prompt.token_ids)
            self._texts[sequence] = texts
        sources = texts.sources
        own = sources[OWN] = sources[OWN] + _text(sequence.token_ids[len(sources[OWN]) :])
        if texts.source:
            pairs = zip(
                own[texts.aligned :][:NEAR_TOKENS],
                sources[texts.source][texts.place : texts.place + NEAR_TOKENS],
                strict=False,
            )
            copied = sum(itertools.takewhile(bool, itertools.starmap(operator.eq, pairs)))
            texts.place, texts.aligned = texts.place + copied, texts.aligned + copied
        return texts

    def _add_forced(self, draft: Draft) -> bool:
        before = len(draft.tokens)
        if draft.matcher:
            draft.extend((token, FORCED) for token in draft.matcher.forced_after(draft.tokens))
        return len(draft.tokens) > before

    def _add_match(self, draft: Draft, texts: _Texts) -> None:
        own = texts.sources[OWN] + _text(draft.tokens)
        sources = texts.sources | {OWN: own}
        matches = [*self._matches(own, sources, texts)]
        if not matches:
            return
        best = max(matches, key=lambda match: draft.acceptance(next(_kinds(match))))
        if best.size >= LONG_MATCH and not draft.tokens:
            texts.source, texts.place, texts.aligned = best.source, best.end, len(own)
        following = map(ord, sources[best.source][best.end : best.end + draft.room])
        # A match near the end of the sequence itself is a repetition, which is likely to go on.
        tokens = itertools.cycle(following) if best.source == OWN else following
        draft.extend(zip(tokens, _kinds(best), strict=False))

    def _matches(self, own: str, sources: dict[str, str], texts: _Texts) -> Iterator[Match]:
        """The longest match that is at or just after the place, and the longest in each text."""
        if source := texts.source:
            text, sizes = sources[source], SIZES if texts.source == PREDICTION else self._sizes
            stop, match = min(texts.place + NEAR_TOKENS, len(text) - 1), None
            for size in sizes:
                if (start := text.find(own[-size:], max(0, texts.place - size), stop)) < 0:
                    break
                match = Match(source, True, size, start + size)
            if match:
                yield match
                if match.size >= SURE_MATCH:
                    return
        for source, text in sources.items():
            stop, match = len(text) - 1, None
            for size in SIZES if source == PREDICTION else self._sizes:
                if size > len(own) or (start := text.rfind(own[-size:], 0, stop)) < 0:
                    break
                match = Match(source, False, size, stop := start + size)
            if match:
                yield match


def _kinds(match: Match) -> Iterator[Kind]:
    """Each token that is right makes the match one longer."""
    kinds = KINDS[match.source, match.is_near]
    return (kinds[bisect.bisect(SIZES, size) - 1] for size in itertools.count(match.size))


def _text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))
