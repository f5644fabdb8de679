"""Codes that are stored as indices into a codebook, as in GGML's IQ types."""

from dataclasses import dataclass

import numpy as np

from foveal.utils.arrays import Array

BLOCK = 256
SIGN = 8  # A 4-bit code is its level, plus this if its sign bit is set.


@dataclass(frozen=True, eq=False)
class Grid:
    """A block has its indices' low bytes, then their high bits, then a sign bit for each code.

    With four high bits, the highest is the sign of its whole entry, and no other signs follow.
    """

    levels: Array  # uint8 [entry, code], with 4 or 8 codes to an entry.
    high_bits: int

    @property
    def steps(self) -> int:
        return int(self.levels.shape[1])

    @property
    def block_bytes(self) -> int:
        return (BLOCK // self.steps * (8 + self.high_bits) + BLOCK * (self.high_bits < 4)) // 8

    def unpack(self, rows: Array, count: int) -> Array:
        """The first `count` codes of each row, one to a byte."""
        blocks = rows.reshape(-1, self.block_bytes)
        entries, width = BLOCK // self.steps, self.high_bits
        low, high, signs = np.split(blocks, [entries, entries * (8 + width) // 8], axis=1)
        indices = low.astype(np.uint16)
        if width:
            parts = high[..., None] >> np.arange(0, 8, width, np.uint8) & (1 << width) - 1
            indices |= parts.reshape(low.shape).astype(np.uint16) << 8
        if signs.size:
            codes = self.levels[indices].reshape(-1, BLOCK)
            codes += SIGN * np.unpackbits(signs, axis=1, bitorder="little")
        else:
            codes = np.concatenate([self.levels, self.levels + SIGN])[indices]
        return np.asarray(codes.reshape(len(rows), -1)[:, :count])
