"""4-bit codes with one scale for each block of the flattened matrix."""

import math
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from foveal.backends.quantized import MIN_GROUP, Factor, QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.utils.arrays import Array, Floats


class FourBit(QuantizedMatrix):
    def __init__(self, shape: tuple[int, ...], table: Floats, blocksize: int) -> None:
        self.shape, self.blocksize, inputs = shape, blocksize, shape[1]
        # A block that no row straddles may be smaller than the file's, with its scale repeated.
        common = math.gcd(blocksize, inputs)
        straddles = common < min(blocksize, MIN_GROUP)
        scale = Factor("F32", blocksize if straddles else common)
        self.scheme = QuantScheme(4, (scale,), table=tuple(table.tolist()), straddles=straddles)
        # After this many rows, a row, a block and a byte start together again.
        self.period = math.lcm(blocksize, inputs, 2) // inputs

    @abstractmethod
    def flat_pieces(self) -> Iterator[tuple[Array, Floats]]:
        """Codes, one to a byte, and their scales. Each piece but the last is whole periods."""

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        inputs = self.shape[1]
        offsets = np.arange(self.scheme.numbers(self.scheme.scales[0], inputs)) * self.scheme.block
        for codes, scales in self.flat_pieces():
            starts = np.arange(0, len(codes), inputs)
            own = scales.take((starts[:, None] + offsets) // self.blocksize, mode="clip")
            rows = QuantizedRows(codes.reshape(-1, inputs), (own,))
            splits = (self.blocksize - starts % self.blocksize).astype(np.int32)
            yield rows._replace(splits=splits) if self.scheme.straddles else rows


def unpack_nibbles(packed: Array) -> Array:
    """The high nibble comes first."""
    wide = packed.astype("<u2")
    return np.asarray((wide >> 4 | wide << 8) & 0x0F0F, "<u2").view(np.uint8)


def pack_nibbles(codes: Array, padding: int) -> Array:
    even = np.append(codes, np.uint8(padding)) if len(codes) % 2 else codes
    return np.asarray(even[0::2] << 4 | even[1::2])
