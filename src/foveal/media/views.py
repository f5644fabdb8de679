"""What an encoder takes in one piece, and the views that a vision tower takes."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np

from foveal.media.resizing import Size
from foveal.utils.arrays import Array, Floats, Indices

SAMPLED_VALUES = 509


@dataclass(frozen=True)
class EncoderInput:
    """A piece of an item that is encoded by itself.

    A subclass is a frozen dataclass. Its first field is an array, and any others are small.
    """

    @property
    def values(self) -> Array:
        values: Array = getattr(self, fields(self)[0].name)
        return values

    @property
    def cost(self) -> int:
        """Grows with the work of encoding it. The unit is one colour of one pixel."""
        return self.values.size

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def digest(self) -> object:
        """Equal inputs share it. It only samples the values, so that it is quick to make."""
        sample = self.values.flat[:: self.values.size // SAMPLED_VALUES + 1]
        others = [getattr(self, field.name) for field in fields(self)[1:]]
        return type(self), self.values.shape, repr(others), sample.tobytes()

    def with_values(self, values: Array) -> Self:
        return replace(self, **{fields(self)[0].name: values})


class Normalization(NamedTuple):
    """A channel's value is (byte * scale - mean) / std."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Patching(NamedTuple):
    """The arguments of `View.patches`."""

    size: int
    depth: int = 1
    is_channels_last: bool = False
    blank_rows: int = 0  # These come first, and are zeros.


@dataclass(frozen=True)
class View(EncoderInput):
    """A tile, a slice, a whole image or a few frames. The tower never attends across two views.

    Pixels stay bytes until they are encoded, so queued and cached views are four times smaller.
    """

    pixels: Array  # [height, width, channel] or [frame, height, width, channel], from 0 to 255.
    normalization: Normalization
    times: tuple[int, ...] = ()  # The frames' times, for an encoder that takes them.

    @classmethod
    def blank(
        cls, size: Size, normalization: Normalization, frames: int = 1, times: tuple[int, ...] = ()
    ) -> "View":
        """Makes a dummy view for memory planning. Its pixels and patches occupy no memory."""
        pixels = np.broadcast_to(np.uint8(0), (frames, size[1], size[0], 3))
        return cls(pixels, normalization, times)

    @property
    def frames(self) -> int:
        return len(self.pixels) if self.pixels.ndim == 4 else 1

    @property
    def size(self) -> Size:
        return self.pixels.shape[-2], self.pixels.shape[-3]

    def grid(self, patch_size: int) -> tuple[int, int]:
        """Returns the rows and columns of patches. Partial patches at the edges are dropped."""
        height, width = self.pixels.shape[-3:-1]
        return height // patch_size, width // patch_size

    def patches(
        self, size: int, depth: int = 1, is_channels_last: bool = False, blank_rows: int = 0
    ) -> Floats:
        """Returns normalized patches, row by row, each flattened as (channel, time, y, x).

        That is a convolution kernel's order. A patch covers `depth` frames; a still image repeats.
        """
        rows, columns = self.grid(size)
        cut = self.pixels[..., : rows * size, : columns * size, :]
        grid = cut.reshape(-1, min(depth, self.frames), rows, size, columns, size, 3)
        count = blank_rows + len(grid) * rows * columns
        patches: Floats = np.zeros((count, 3 * depth * size * size), np.float32)
        if not any(self.pixels.strides):  # The view is blank, so the zeros are left untouched.
            return patches
        values = patches[blank_rows:].reshape(len(grid), rows, columns, 3, depth, size, size)
        values[...] = np.ascontiguousarray(grid.transpose(0, 2, 4, 6, 1, 3, 5))
        values = values.reshape(-1, 3, depth * size * size)
        scale, mean, std = self.normalization
        values *= np.float32(scale)
        values -= np.array(mean, np.float32)[:, None]
        values /= np.array(std, np.float32)[:, None]
        if is_channels_last:
            patches[blank_rows:] = values.swapaxes(1, 2).reshape(len(values), -1)
        return patches


def coordinates(rows: int, columns: int) -> Indices:
    """The (row, column) of each patch of a grid, row by row."""
    return np.indices((rows, columns), np.int32).reshape(2, -1).T


def squares(rows: int, columns: int, side: int) -> Indices:
    """Groups a grid's patches into squares: [square, side * side] indices, in row-major order.

    Rows and columns that are left over at the edges are dropped.
    """
    grid = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
    whole = grid[: rows - rows % side, : columns - columns % side]
    return whole.reshape(rows // side, side, -1, side).swapaxes(1, 2).reshape(-1, side * side)
