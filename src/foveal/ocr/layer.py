"""A PDF page's text layer: which of its words can be trusted, and which the answer has."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from foveal.media.decoding.pdf_text import Word
from foveal.ocr.boxes import Box
from foveal.ocr.elements import INLINE_FORMULA, Element
from foveal.ocr.ink import Ink
from foveal.utils.arrays import Array

UNSPACED = "\u2e80-\u9fff\uf900-\ufaff"  # In Chinese and Japanese, a character is a token.
TOKEN = re.compile(rf"{INLINE_FORMULA.pattern}|\d+(?:[.,]\d+)*|[^\W\d_{UNSPACED}]+|\S")
ALIKE = {  # Quotes and dashes.
    **dict.fromkeys((0x2018, 0x2019, 0x2032), "'"),
    **dict.fromkeys((0x201C, 0x201D), '"'),
    **dict.fromkeys((*range(0x2010, 0x2015), 0x2212), "-"),
}
LIGATURE = re.compile("[\ufb00-\ufb06]")
# What a font without a map of its characters gives, and accents that TeX sets beside their letters.
GARBLED = re.compile("[\x00-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff\xa8\xaf\xb4\xb8\u02c6-\u02dd]")
SURE = 0.08  # An element with less doubt can refute a font.


@dataclass(frozen=True)
class Token:
    text: str
    gap: str | None  # The space before it. None at a line's start, where that is unknown.
    words: tuple[int, ...] = ()  # The layer's words that it is part of.

    @property
    def key(self) -> str:
        """What two readings of the same print agree on."""
        return unicodedata.normalize("NFKC", self.text.translate(ALIKE)).casefold()


def tokens_of(text: str) -> list[Token]:
    """Joining their gaps and texts gives the text back, less any space at its end."""
    found = [*TOKEN.finditer(text)]
    ends = [0, *(each.end() for each in found)]
    return [
        Token(each[0], text[end : each.start()]) for each, end in zip(found, ends, strict=False)
    ]


def text_of(tokens: Iterable[Token]) -> str:
    return "".join((" " if each.gap is None else each.gap) + each.text for each in tokens)


class Layer:
    """Only words that can be seen count. Hidden ones may be a poor OCR's, or have been redacted."""

    def __init__(self, words: Sequence[Word], ink: Ink) -> None:
        self._ink = ink
        self.word_of = np.full(len(ink.glyphs), -1)  # For each glyph.
        self.words: list[Word] = []
        centres = (ink.glyphs[:, :2] + ink.glyphs[:, 2:]) / 2
        order = centres[:, 1].argsort()
        x, y = centres[order].T
        for word in (word for word in words if word.is_drawn):
            box = Box(*word.box).grown(0.001, 0.001)
            near = slice(*y.searchsorted([box.top, box.bottom]))
            glyphs = order[near][(x[near] >= box.left) & (x[near] <= box.right)]
            letters = sum(map(str.isalnum, word.text))
            if 0 < letters <= 6 * len(glyphs) or ink.strokes(box) > letters:
                self.word_of[glyphs] = len(self.words)
                self.words.append(word)
        self.boxes = np.array([word.box for word in self.words]).reshape(-1, 4)
        self.is_garbled = np.array([bool(GARBLED.search(w.text)) for w in self.words], bool)
        self.tokens = [*self._tokens()]
        self._fonts = np.array([word.font for word in self.words], int)
        self._asked, self._agreed = Counter[int](), Counter[int]()  # Words, by their fonts.
        self.is_free = np.ones(len(self.words), bool)  # Whether no element has the word yet.
        self.is_trusted = np.ones(len(self.words), bool)
        self.weigh([])

    @property
    def is_open(self) -> Array:
        return np.asarray(self.is_free & self.is_trusted)

    @property
    def is_confirmed(self) -> Array:
        """Whether the model has read a word's font alike, or, if it never met that, the others."""
        is_sound = 2 * self._agreed.total() > self._asked.total()
        fonts = self._fonts.tolist()
        return np.array([self._agreed[f] > 0 if self._asked[f] else is_sound for f in fonts], bool)

    def of_glyphs(self, of_words: Array) -> Array:
        """For each glyph, its word's flag, or False if it is in no word."""
        return np.asarray(np.append(of_words, False)[self.word_of])

    def weigh(self, elements: Iterable[Element]) -> None:
        """Distrusts each font that is garbled, or in which the model surely reads other words."""
        denied = Counter[int]()
        for element in elements:
            if element.fault or element.label == "formula" or not (text := element.content):
                continue
            read = {token.key for token in tokens_of(text)}
            is_inside = element.box.holds(self.boxes) if element.box else self.is_free
            for token in self.among(is_inside & self.is_free):
                if len(token.text) > 2 or not token.text.isascii():
                    font = self.words[token.words[0]].font
                    self._asked[font] += 1
                    self._agreed[font] += token.key in read
                    denied[font] += token.key not in read and element.doubt < SURE
        for font in np.unique(self._fonts).tolist():
            is_its = self._fonts == font
            if denied[font] > 2 + 5 * self._agreed[font] or self.is_garbled[is_its].mean() > 0.3:
                self.is_trusted[is_its & self.is_free] = False

    def explains(self, box: Box) -> bool:
        """Whether trusted words make up all the text in the box, so that none of it is an image."""
        is_inside = box.holds(self._ink.glyphs) & self._ink.is_letter
        others = (is_inside & ~self.of_glyphs(self.is_trusted)).sum()
        return bool(self.is_trusted.any() and others <= 0.03 * is_inside.sum() + 2)

    def among(self, chosen: Array) -> list[Token]:
        flags = chosen.tolist()
        return [token for token in self.tokens if flags[token.words[0]]]

    def take(self, tokens: Iterable[Token]) -> None:
        self.is_free[[word for token in tokens for word in token.words]] = False

    def box_of(self, tokens: Iterable[Token]) -> Box:
        return Box.around(self.words[word].box for token in tokens for word in token.words)

    def paragraphs(self, chosen: Array) -> list[list[Token]]:
        """Those words, in the file's order, cut wherever the next is not close to the last."""
        groups: list[list[Token]] = []
        for token in self.among(chosen & ~self.is_garbled):
            if groups and self._follows(groups[-1], token):
                groups[-1].append(token)
            else:
                groups.append([token])
        return groups

    def _follows(self, group: list[Token], token: Token) -> bool:
        number, last = token.words[0], group[-1].words[-1]
        if not any(word.starts_line for word in self.words[last + 1 : number + 1]):
            return True
        line, box = self.box_of(group[-8:]), Box(*self.words[number].box)
        height = max(Box(*self.words[each.words[-1]].box).height for each in group[-8:])
        is_next_line = line.bottom - height < box.top < line.bottom + 0.9 * height
        return is_next_line and abs(box.left - self.box_of(group).left) < 4 * height

    def _tokens(self) -> Iterator[Token]:
        """A word that is broken over two lines is one token."""
        tokens: list[Token] = []
        for number, (before, word) in enumerate(pairwise([None, *self.words])):
            assert word
            text = LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), word.text)
            # Some typesetters make a double quote of two single ones.
            text = text.replace("\u2018\u2018", "\u201c").replace("\u2019\u2019", "\u201d")
            own = [Token(each, "", (number,)) for each in TOKEN.findall(text)]
            is_broken = word.starts_line and before and re.search(r"[^\W\d][-\xad]\Z", before.text)
            if is_broken and text[0].islower():
                _, stem = tokens.pop(), tokens.pop()
                own[0] = Token(stem.text + own[0].text, stem.gap, (*stem.words, number))
            elif own and not is_broken:
                own[0] = Token(own[0].text, None if word.starts_line else " ", (number,))
            tokens += own
        yield from tokens
