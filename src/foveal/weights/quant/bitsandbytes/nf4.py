"""4-bit codes with a scale for each block of the flattened matrix, and the quantizing to NF4."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from foveal.backends.backend import Backend
from foveal.backends.quantized import MIN_GROUP, Factor, QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.errors import ModelError
from foveal.utils.arrays import Array, Floats, to_float32
from foveal.weights.safetensors_file import StoredTensor

BLOCKSIZE = 64
# Quantiles of the normal distribution, from the QLoRA paper (Dettmers et al., 2023).
# fmt: off
TABLE = np.array(
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
    np.float32,
)
# fmt: on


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


class NF4(FourBit):
    def __init__(
        self, name: str, stored: StoredTensor, ops: Backend, count: Callable[[int], None]
    ) -> None:
        super().__init__(stored.shape, TABLE, BLOCKSIZE)
        self.name, self._stored, self._ops, self._count = name, stored, ops, count

    def flat_pieces(self) -> Iterator[tuple[Array, Floats]]:
        for rows in self._whole_periods():
            codes, scales = self._ops.quantize(rows.ravel(), TABLE, BLOCKSIZE)
            if not np.isfinite(scales).all():
                raise ModelError(f"tensor {self.name} holds NaN or infinity")
            self._count(rows.size)
            yield codes, scales

    def _whole_periods(self) -> Iterator[Floats]:
        rest = np.empty((0, self.shape[1]), np.float32)
        for piece in map(to_float32, self._stored.rows(self.first_row, self.shape[0]).pieces()):
            rows = np.concatenate([rest, piece]) if len(rest) else piece
            whole, rest = np.split(rows, [len(rows) - len(rows) % self.period])
            if len(whole):
                yield whole
        if len(rest):
            yield rest
