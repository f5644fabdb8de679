"""Rectangles on a page, in fractions of its width and height."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from foveal.utils.arrays import Array


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def on_grid(cls, numbers: Sequence[str], grid: int) -> "Box | None":
        """From the locations that a model wrote, which may be too few, too large or swapped."""
        sides = [min(int(digits[:9]) / grid, 1) for digits in numbers]
        if len(sides) < 4:
            return None
        (left, right), (top, bottom) = sorted(sides[0:3:2]), sorted(sides[1:4:2])
        return cls(left, top, right, bottom)

    @classmethod
    def around(cls, boxes: Iterable[Iterable[float]]) -> "Box":
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return cls(*map(float, (min(lefts), min(tops), max(rights), max(bottoms))))

    @property
    def width(self) -> float:
        return max(0, self.right - self.left)

    @property
    def height(self) -> float:
        return max(0, self.bottom - self.top)

    @property
    def area(self) -> float:
        return self.width * self.height

    def common(self, other: "Box") -> "Box":
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def share_in(self, other: "Box") -> float:
        return self.common(other).area / self.area if self.area else 0

    def grown(self, x: float, y: float) -> "Box":
        return Box(self.left - x, self.top - y, self.right + x, self.bottom + y).common(WHOLE)

    def placed_in(self, frame: "Box") -> "Box":
        """A box within a crop, as a box of the page."""
        xs = [frame.left + x * frame.width for x in self[::2]]
        ys = [frame.top + y * frame.height for y in self[1::2]]
        return Box(xs[0], ys[0], xs[1], ys[1])

    def turned(self, turns: int) -> "Box":
        """Where it is after so many quarter turns of the page, counterclockwise."""
        once = Box(self.top, 1 - self.right, self.bottom, 1 - self.left)
        return once.turned(turns - 1) if turns % 4 else self

    def pixels(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        left, top, right, bottom = (round(a * b) for a, b in zip(self, size * 2, strict=True))
        return left, top, right, bottom

    def holds(self, boxes: Array) -> Array:
        """For each row of `boxes`, whether its centre is within this one."""
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        return np.asarray(((centres >= self[:2]) & (centres <= self[2:])).all(1))


WHOLE = Box(0, 0, 1, 1)
