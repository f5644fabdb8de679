"""The unit of a tower's work."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.arrays import Floats


class Normalization(NamedTuple):
    """A channel's value is (byte * scale - mean) / std."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class View:
    """A tile, a slice or a whole image: the most that a tower attends across.

    It stays in bytes until it is encoded, which makes waiting and cached images four times smaller.
    """

    pixels: NDArray[np.uint8]  # [height, width, channel]
    normalization: Normalization

    def patches(self, size: int) -> Floats:
        """Row by row, each in a convolution kernel's order: channel, y, x. Ragged edges are cut."""
        rows, columns = self.pixels.shape[0] // size, self.pixels.shape[1] // size
        grid = self.pixels[: rows * size, : columns * size].reshape(rows, size, columns, size, -1)
        planes = np.ascontiguousarray(grid.transpose(0, 2, 4, 1, 3))
        values = planes.reshape(rows * columns, -1, size * size).astype(np.float32)
        scale, mean, std = self.normalization
        values *= np.float32(scale)
        values -= np.array(mean, np.float32)[:, None]
        values /= np.array(std, np.float32)[:, None]
        return values.reshape(rows * columns, -1)
