"""Lines an element's text up with the text layer, whose characters win where the two differ."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

import numpy as np

from foveal.ocr.boxes import WHOLE
from foveal.ocr.elements import Element
from foveal.ocr.layer import Layer, Token, text_of, tokens_of

SLACK = 0.01, 0.02  # A model's box may be off by about a line.
FOUND = 0.6  # The share of a text's words that must be in the layer for it to be found there.
LONGEST_EDIT = 8  # In tokens. A longer one is taken only from within the element's box.
FORMED = ("markdown", "code")  # Their signs and spaces mean something, so only words may change.

Tokens = Sequence[Token]


class Alignment:
    """Making it takes the words that match. Once all have theirs, `correct` takes the others."""

    share: float  # Of the element's words, those that the layer has.
    _theirs: Tokens
    _blocks: list[tuple[int, int, int]]  # Equal stretches: our start, their start and the length.

    def __init__(self, element: Element, layer: Layer) -> None:
        self._element, self._layer = element, layer
        self._ours = tokens_of(element.text)
        box = element.box or WHOLE
        self._is_inside = box.holds(layer.boxes) & bool(element.box)
        self._search(box.grown(*SLACK).holds(layer.boxes))
        if self.share < FOUND and element.box:  # The box may be wrong.
            near = self._theirs, self._blocks, self.share
            self._search(layer.is_open)
            if self.share < FOUND or max(size for *_, size in self._blocks) < 3:
                self._theirs, self._blocks, self.share = near
        self.found = [token for _, j, n in self._blocks for token in self._theirs[j : j + n]]
        layer.take(self.found)

    def correct(self) -> None:
        element, layer = self._element, self._layer
        may_drop = bool(element.box and layer.explains(element.box))
        tokens: list[Token] = []
        for ours, theirs, is_equal in self._pieces():
            if is_equal:
                is_formed = element.label in FORMED
                tokens += ours if is_formed else map(self._agreed, ours, theirs)
            elif element.label in FORMED:
                tokens += self._respelled(ours, theirs)
            else:
                tokens += self._chosen(ours, theirs, may_drop)
        element.text = text_of(tokens) if element.label in FORMED else text_of(tokens).strip()

    def _search(self, chosen: np.ndarray) -> None:
        theirs = self._theirs = self._layer.among(chosen & self._layer.is_open)
        a, b = ([token.key for token in tokens] for tokens in (self._ours, theirs))
        blocks = SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()[:-1]
        words = sum(token.text.isalnum() for token in self._ours)
        # A common word or a comma in a neighbour's line matches by chance.
        self._blocks = [
            (i, j, n)
            for i, j, n in blocks
            if self._is_inside[theirs[j].words[0]]
            or sum(len(token.text) for token in theirs[j : j + n]) >= min(5, len(self._ours) + 1)
        ]
        matched = (self._ours[i : i + n] for i, _, n in self._blocks)
        self.share = sum(t.text.isalnum() for tokens in matched for t in tokens) / max(words, 1)

    def _pieces(self) -> Iterator[tuple[Tokens, Tokens, bool]]:
        """Both sides of each stretch that is equal or differs. Others' words are left out."""
        ours, theirs, is_free = self._ours, self._theirs, self._layer.is_free
        own = {word for token in self.found for word in token.words}
        i = j = 0
        for number, (next_i, next_j, n) in enumerate([*self._blocks, (len(ours), len(theirs), 0)]):
            between = [t for t in theirs[j:next_j] if is_free[t.words[0]] or t.words[0] in own]
            if not (number and n) or len(between) > LONGEST_EDIT:
                inside = [t for t in between if self._is_inside[t.words[0]] or t.words[0] in own]
                if not self._element.box:  # A word at either end may be misread too.
                    count = sum(token.text[0].isalnum() for token in ours[i:next_i])
                    words = [token for token in between if token.text[0].isalnum()]
                    inside = words[:count] if number else words[len(words) - count :]
                between = inside
            yield ours[i:next_i], between, False
            i, j = next_i + n, next_j + n
            yield ours[next_i:i], theirs[next_j:j], True

    def _agreed(self, ours: Token, theirs: Token) -> Token:
        """The model puts spaces around signs. The layer would join an exponent to its base."""
        keeps_gap = theirs.gap is None or (ours.gap and not theirs.gap and ours.text[0].isdigit())
        return replace(theirs, gap=ours.gap and " ") if keeps_gap else theirs

    def _chosen(self, ours: Tokens, theirs: Tokens, may_drop: bool) -> Tokens:
        self._layer.take(theirs)
        if not theirs:
            is_invented = may_drop and not _knows_better(ours, theirs)
            return [] if is_invented and any(token.text.isalnum() for token in ours) else ours
        is_garbled = [self._layer.is_garbled[token.words[0]] for token in theirs]
        sound = [token for token, flag in zip(theirs, is_garbled, strict=True) if not flag]
        if len(theirs) > 2 * len(ours) + LONGEST_EDIT or not ours:  # The model has skipped these.
            return sound
        if any(is_garbled) or _knows_better(ours, theirs):
            return ours
        return theirs if may_drop or _likeness(ours, theirs) > 0.5 else ours

    def _respelled(self, ours: Tokens, theirs: Tokens) -> Tokens:
        a, b = ([t for t in side if t.text[0].isalnum()] for side in (ours, theirs))
        if len(a) != len(b):
            return ours
        pairs = zip(a, b, strict=True)
        better = {id(x): y for x, y in pairs if is_misreading(x, y, self._layer)}
        self._layer.take(better.values())
        return [replace(token, text=better.get(id(token), token).text) for token in ours]


def is_misreading(ours: Token, theirs: Token, layer: Layer) -> bool:
    """Whether the model's word or number is so like the layer's that it must be that one."""
    is_same_kind = ours.text[0].isdigit() == theirs.text[0].isdigit()
    is_sound = not layer.is_garbled[theirs.words[0]] and not _knows_better([ours], [theirs])
    return is_same_kind and is_sound and _likeness([ours], [theirs]) >= 0.5


def _likeness(ours: Tokens, theirs: Tokens) -> float:
    return SequenceMatcher(None, _letters(ours), _letters(theirs), autojunk=False).ratio()


def _letters(tokens: Tokens) -> str:
    return "".join(token.key for token in tokens)


def _knows_better(ours: Tokens, theirs: Tokens) -> bool:
    """The layer has no formulas, fonts of symbols often give it `m` for `μ` or `5` for `=`, and it
    guesses at spaces and at the hyphens that end lines."""
    a, b = _letters(ours), _letters(theirs)
    if a.replace("-", "") == b.replace("-", ""):
        return bool(re.search(r"[\d-]", a + b)) or len(theirs) > len(ours) + 1
    missing = set(a) - set(b)
    return any(
        unicodedata.category(c) in ("Sm", "Sc") or "GREEK" in unicodedata.name(c, "")
        for c in missing
    )
