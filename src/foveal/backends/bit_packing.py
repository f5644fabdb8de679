"""Where a checkpoint's rows have the bits of their codes, so that one routine unpacks them all."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from foveal.utils.arrays import Array, Indices

QUAD = 4


class BitField(NamedTuple):
    """Code j of a block's quad i has `width` bits at bit `starts[i] + j * stride` of the block."""

    starts: tuple[int, ...]
    stride: int
    width: int


class BitPacking(NamedTuple):
    """A row is a series of blocks. Bits count from the lowest of a block's first byte."""

    block_bytes: int
    fields: tuple[BitField, ...]  # From a code's lowest bits to its highest.
    flip: int = 0  # Each code is XORed with this. 128 makes a signed byte's code.

    @classmethod
    def dense(cls, bits: int) -> "BitPacking":
        """Each code follows the one before."""
        return cls(bits, (BitField((0, QUAD * bits), bits, bits),))

    def unpack(self, rows: Array, count: int) -> Array:
        """The first `count` codes of each row, one to a byte."""
        if self.fields == BYTES.fields and self.block_bytes == BYTES.block_bytes:
            return rows[:, :count] ^ np.uint8(self.flip)
        if self == NIBBLES:
            pairs = rows[:, : -(-count // 2)].astype("<u2")
            return np.asarray((pairs | pairs << 4) & 0x0F0F, "<u2").view(np.uint8)[:, :count]
        codes, filled = np.full((len(rows), count), self.flip, np.uint8), 0
        for starts, stride, width in fields_of(self, count):
            byte, shift = np.divmod((starts[:, None] + np.arange(QUAD) * stride).ravel()[:count], 8)
            bits = rows.take(byte, axis=1) >> shift.astype(np.uint8)
            if (shift + width).max() > 8:
                bits |= rows.take(byte + 1, axis=1, mode="clip") << (8 - shift).astype(np.uint8)
            codes ^= (bits & np.uint8((1 << width) - 1)) << np.uint8(filled)
            filled += width
        return codes


NIBBLES, BYTES = BitPacking.dense(4), BitPacking.dense(8)
SIGNED_BYTES = BYTES._replace(flip=128)


@lru_cache(64)
def fields_of(packing: BitPacking, count: int) -> list[tuple[Indices, int, int]]:
    """The fields, with the start of every quad in a row of `count` codes."""
    quads, fields = -(-count // QUAD), []
    for starts, stride, width in packing.fields:
        block, quad = np.divmod(np.arange(quads), len(starts))
        bits = block * 8 * packing.block_bytes + np.array(starts)[quad]
        fields.append((bits.astype(np.int32), stride, width))
    return fields
