"""The unit of a tower's work."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foveal.media.resizing import Size
from foveal.utils.arrays import Array, Floats, Indices


class Normalization(NamedTuple):
    """A channel's value is (byte * scale - mean) / std."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class View:
    """A tile, a slice, a whole image or a few frames: the most that an encoder attends across.

    It stays in bytes until it is encoded, which makes waiting and cached images four times smaller.
    """

    pixels: Array  # [height, width, channel] or [frame, height, width, channel], from 0 to 255.
    normalization: Normalization
    times: tuple[int, ...] = ()  # Of the frames, for an encoder that is told them.

    @classmethod
    def blank(
        cls, size: Size, normalization: Normalization, frames: int = 1, times: tuple[int, ...] = ()
    ) -> "View":
        """For sizing memory, and never run. Neither its pixels nor its patches take any."""
        pixels = np.broadcast_to(np.uint8(0), (frames, size[1], size[0], 3))
        return cls(pixels, normalization, times)

    @property
    def frames(self) -> int:
        return len(self.pixels) if self.pixels.ndim == 4 else 1

    @property
    def size(self) -> Size:
        return self.pixels.shape[-2], self.pixels.shape[-3]

    def grid(self, patch_size: int) -> tuple[int, int]:
        """Rows and columns of patches. Ragged edges are cut."""
        height, width = self.pixels.shape[-3:-1]
        return height // patch_size, width // patch_size

    def patches(self, size: int, depth: int = 1) -> Floats:
        """Row by row, each in a convolution kernel's order: channel, time, y, x.

        A patch spans `depth` frames, and a still image fills them all.
        """
        rows, columns = self.grid(size)
        cut = self.pixels[..., : rows * size, : columns * size, :]
        grid = cut.reshape(-1, min(depth, self.frames), rows, size, columns, size, 3)
        values: Floats = np.zeros((len(grid), rows, columns, 3, depth, size, size), np.float32)
        if not any(self.pixels.strides):  # Blank.
            return values.reshape(-1, 3 * depth * size * size)
        values[...] = np.ascontiguousarray(grid.transpose(0, 2, 4, 6, 1, 3, 5))
        values = values.reshape(-1, 3, depth * size * size)
        scale, mean, std = self.normalization
        values *= np.float32(scale)
        values -= np.array(mean, np.float32)[:, None]
        values /= np.array(std, np.float32)[:, None]
        return values.reshape(len(values), -1)


def coordinates(rows: int, columns: int) -> Indices:
    """The (row, column) of each patch of a grid, row by row."""
    return np.indices((rows, columns), np.int32).reshape(2, -1).T


def squares(rows: int, columns: int, side: int) -> Indices:
    """For each square of `side` patches a side, the numbers of its patches. Both go row by row."""
    grid = np.arange(rows * columns, dtype=np.int32).reshape(rows // side, side, -1, side)
    return grid.swapaxes(1, 2).reshape(-1, side * side)
