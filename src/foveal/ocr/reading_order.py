"""Where an element that was found late belongs among the others."""

from collections.abc import Sequence

import numpy as np

from foveal.ocr.boxes import Box
from foveal.ocr.elements import FURNITURE, Element
from foveal.utils.arrays import Array

SAME_COLUMN = 0.7  # Two boxes have this much of their joint width in common.


def place_for(element: Element, elements: Sequence[Element], words: Array) -> int:
    """`words` has the boxes of the text layer's words, in the file's order."""
    boxes = {n: e.box for n, e in enumerate(elements) if e.box and e.label not in FURNITURE}
    if not element.box:
        return len(elements)
    own = np.flatnonzero(element.box.holds(words))
    # If the word before its own is in a column to its left, it goes on from there.
    for number, box in boxes.items() if own.size and own[0] else ():
        if box.right < element.box.left and box.holds(words[own[0] - 1, None])[0]:
            return number + 1
    return _place_by_layout(element.box, boxes, len(elements))


def _place_by_layout(box: Box, boxes: dict[int, Box], end: int) -> int:
    """It follows what is above it, unless it begins a column that goes on below."""

    def shares_column(other: Box) -> bool:
        return box.common(other).width > SAME_COLUMN * Box.around([box, other]).width

    met = [n for n, other in boxes.items() if other.common(box).width]
    above = [n for n in met if boxes[n].top + boxes[n].bottom < box.top + box.bottom]
    below = min((n for n in met if n not in above), key=lambda n: boxes[n].top, default=None)
    if not above:
        is_top = all(box.top < other.top for other in boxes.values())
        return below if below is not None else 0 if is_top else end
    nearest = boxes[max(above, key=lambda n: boxes[n].bottom)]
    if below is not None and shares_column(boxes[below]) and not shares_column(nearest):
        return max(below, above[-1] + 1)
    return above[-1] + 1
