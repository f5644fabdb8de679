"""How an image becomes an overview and a grid of slices, each of about the same area."""

import math
from typing import NamedTuple

from foveal.media.resizing import Size


class Slicing(NamedTuple):
    overview: Size
    rows: int = 0
    columns: int = 0
    slice: Size = (0, 0)

    @property
    def whole(self) -> Size:
        """The size of the resized image that the slices cover, or else of the overview."""
        width, height = self.slice
        return (self.columns * width, self.rows * height) if self.rows else self.overview

    @property
    def sizes(self) -> list[Size]:
        """The size of each view: the overview first, and then the slices."""
        return [self.overview, *[self.slice] * (self.rows * self.columns)]


def plan_slices(
    size: Size, most: int, side: int, patch: int, prefers_rows: bool = False
) -> Slicing:
    """Every view has about the area of a square of `side`, in whole patches.

    Of two grids that fit alike, the first is taken, or with `prefers_rows` the one with more rows.
    """

    def fit(width: float, height: float) -> Size:
        aspect = width / height
        fitted = int(side / math.sqrt(aspect))
        return _snap(int(fitted * aspect), patch), _snap(fitted, patch)

    width, height = size
    ideal = min(math.ceil(width * height / side**2), most)
    if ideal <= 1:
        return Slicing(fit(*size))
    counts = [n for n in (ideal - 1, ideal, ideal + 1) if 1 < n <= most]
    grids = [(c, n // c) for n in counts for c in range(1, n + 1) if n % c == 0]
    log_aspect = math.log(width / height)
    grids = sorted(grids, key=lambda grid: -grid[1] * prefers_rows)
    columns, rows = min(grids, key=lambda grid: abs(log_aspect - math.log(grid[0] / grid[1])))
    piece = fit(_snap(width, columns) / columns, _snap(height, rows) / rows)
    return Slicing(fit(*size), rows, columns, piece)


def _snap(length: int, step: int) -> int:
    return max(round(length / step), 1) * step
