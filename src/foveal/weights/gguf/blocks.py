"""GGML's quantized types. A row is a series of blocks, each with its codes and their scales."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from foveal.backends.bit_packing import QUAD, BitField, BitPacking
from foveal.backends.grid import Grid
from foveal.backends.quantized import (
    Factor,
    QuantizedMatrix,
    QuantizedRows,
    QuantScheme,
    dequantized,
)
from foveal.errors import ModelError
from foveal.utils.arrays import Array, Floats
from foveal.weights.gguf.iq import GRID_TYPES, GridType
from foveal.weights.quant.floats import FP4
from foveal.weights.safetensors_file import StoredTensor

PIECE_BYTES = 4 << 20  # Two threads then fault in different huge pages.
IQ4 = (-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FLOATS = {0: ("F32", 4), 1: ("F16", 2), 30: ("BF16", 2)}
UNSUPPORTED = {9: "Q8_1", 15: "Q8_K", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0"}
# From bytes, as [row, block, byte], to the codes in their packing and then the factors.
Reader = Callable[[Array], tuple[Array, ...]]


class BlockType(NamedTuple):
    number: int
    weights: int
    block_bytes: int
    packing: BitPacking | Grid
    scheme: QuantScheme
    read: Reader


def _planes(offset: int, width: int, run: int, weights: int) -> BitField:
    """A run of bytes holds that many codes in its lowest bits, then the next ones above them."""
    runs, rest = np.divmod(np.arange(0, weights, QUAD), run * 8 // width)
    plane, byte = np.divmod(rest, run)
    return BitField(tuple(((offset + runs * run + byte) * 8 + plane * width).tolist()), 8, width)


def _fifth_bits(offset: int) -> BitField:
    return BitField(tuple(range(8 * offset, 8 * offset + 32, QUAD)), 1, 1)


def _half(blocks: Array, offset: int) -> Array:
    return blocks.view("<f2")[..., offset // 2].copy()


def _scale(blocks: Array) -> tuple[Array, ...]:
    return (_half(blocks, 0),)


def _scale_and_addend(blocks: Array) -> tuple[Array, ...]:
    return _half(blocks, 0), -_half(blocks, 2)


def _q2_k(blocks: Array) -> tuple[Array, ...]:
    return blocks[..., :16] & 15, _half(blocks, 80), blocks[..., :16] >> 4, _half(blocks, 82)


def _q3_k(blocks: Array) -> tuple[Array, ...]:
    low = np.concatenate([blocks[..., 96:104] & 15, blocks[..., 96:104] >> 4], axis=-1)
    high = np.concatenate([blocks[..., 104:108] >> shift & 3 for shift in (0, 2, 4, 6)], axis=-1)
    return (low | high << 4).view(np.int8) - 32, _half(blocks, 108)


def _q4_k(blocks: Array) -> tuple[Array, ...]:
    """Four 6-bit numbers have a byte each. The other four have a nibble, and those bytes' rest."""
    scales, minima, nibbles = (blocks.view("<u4")[..., word].copy() for word in (1, 2, 3))

    def unpacked(first: Array, low: Array) -> Array:
        second = low & 0x0F0F0F0F | first >> 2 & 0x30303030
        return np.stack([first & 0x3F3F3F3F, second], axis=-1).view(np.uint8)

    return (
        unpacked(scales, nibbles),
        _half(blocks, 0),
        unpacked(minima, nibbles >> 4),
        _half(blocks, 2),
    )


def _q6_k(blocks: Array) -> tuple[Array, ...]:
    return blocks[..., 192:208].view(np.int8), _half(blocks, 208)


def _iq4_xs(blocks: Array) -> tuple[Array, ...]:
    low = np.stack([blocks[..., 4:8] & 15, blocks[..., 4:8] >> 4], axis=-1)
    high = np.stack([blocks[..., 2:4] >> shift & 3 for shift in (0, 2, 4, 6)], axis=-1)
    return (low | high.reshape(low.shape) << 4).view(np.int8) - 32, _half(blocks, 0)


def _tq1_0(blocks: Array) -> tuple[Array, ...]:
    """A byte is a fraction with five digits in base 3. It becomes two bytes of 2-bit codes."""
    codes = 1 + np.arange(256)[:, None] * 3 ** np.arange(5) % 256 * 3 // 256
    tables = codes[:, :4] @ 4 ** np.arange(4), codes[:, 4]
    halves = [table.astype(np.uint8).take(blocks) for table in tables]
    return np.concatenate(halves, axis=-1), _half(blocks, 52)


def _ternary_digits() -> BitField:
    """Where `_tq1_0` puts the codes. A run of bytes has its first digits first."""
    starts = (
        8 * (byte + digit // 4 * 54) + digit % 4 * 2
        for first, end, digits in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
        for digit in range(digits)
        for byte in range(first, end, QUAD)
    )
    return BitField(tuple(starts), 8, 2)


def _in_place(factors: Reader) -> Reader:
    return lambda blocks: (blocks, *factors(blocks))


def _narrow(
    number: int,
    size: int,
    *fields: BitField,
    has_addend: bool = False,
    table: tuple[float, ...] | None = None,
) -> BlockType:
    scales, bits = (Factor("F16", 32),), sum(field.width for field in fields)
    scheme = QuantScheme(bits, scales, scales * has_addend, table=table)
    packing = BitPacking(size, fields, flip=128 * (bits == 8))
    read = _in_place(_scale_and_addend if has_addend else _scale)
    return BlockType(number, 32, size, packing, scheme, read)


def _wide(
    number: int,
    size: int,
    planes: list[tuple[int, int, int]],
    fine: Factor,
    factors: Reader,
    table: tuple[float, ...] | None = None,
) -> BlockType:
    """The types with unsigned scales have minima too."""
    fields, scales = tuple(_planes(*each, 256) for each in planes), (fine, Factor("F16", 256))
    bits = sum(field.width for field in fields)
    scheme = QuantScheme(bits, scales, scales * (fine.type != "I8"), table=table)
    return BlockType(number, 256, size, BitPacking(size, fields), scheme, _in_place(factors))


def _with_grid(own: GridType) -> BlockType:
    def read(blocks: Array) -> tuple[Array, ...]:
        parts, nibbles, half = own.read(blocks)
        return np.concatenate(parts, axis=-1), nibbles, half.astype(np.float32) * own.unit

    scales = Factor("ODD4", own.span), Factor("F32", 256)
    scheme = QuantScheme(4, scales, table=own.values, grid=own.grid)
    return BlockType(own.number, 256, own.block_bytes, own.grid, scheme, read)


_TERNARY = QuantScheme(2, (Factor("F16", 256),))
# Its values are -1 to 2 and ours are -2 to 1, so the codes and the scale are both negated.
_TQ2_0 = BitPacking(66, (_planes(0, 2, 32, 256),), flip=3)


TYPES = {
    "Q4_0": _narrow(2, 18, _planes(2, 4, 16, 32)),
    "Q4_1": _narrow(3, 20, _planes(4, 4, 16, 32), has_addend=True),
    "Q5_0": _narrow(6, 22, _planes(6, 4, 16, 32), _fifth_bits(2)),
    "Q5_1": _narrow(7, 24, _planes(8, 4, 16, 32), _fifth_bits(4), has_addend=True),
    "Q8_0": _narrow(8, 34, _planes(2, 8, 32, 32)),
    "Q2_K": _wide(10, 84, [(16, 2, 32)], Factor("U4", 16), _q2_k),
    "Q3_K": _wide(11, 110, [(32, 2, 32), (0, 1, 32)], Factor("I8", 16), _q3_k),
    "Q4_K": _wide(12, 144, [(16, 4, 32)], Factor("U8", 32), _q4_k),
    "Q5_K": _wide(13, 176, [(48, 4, 32), (16, 1, 32)], Factor("U8", 32), _q4_k),
    "Q6_K": _wide(14, 210, [(0, 4, 64), (128, 2, 32)], Factor("I8", 16), _q6_k),
    "IQ4_NL": _narrow(20, 18, _planes(2, 4, 16, 32), table=IQ4),
    "IQ4_XS": _wide(23, 136, [(8, 4, 16)], Factor("I8", 32), _iq4_xs, table=IQ4),
    "MXFP4": _narrow(39, 17, _planes(1, 4, 16, 32))._replace(
        scheme=QuantScheme(4, (Factor("F8_E8M0", 32),), table=FP4),
        read=_in_place(lambda blocks: (blocks[..., 0],)),
    ),
    **{name: _with_grid(each) for name, each in GRID_TYPES.items()},
    "TQ1_0": BlockType(34, 256, 54, BitPacking(108, (_ternary_digits(),)), _TERNARY, _tq1_0),
    "TQ2_0": BlockType(35, 256, 66, _TQ2_0, _TERNARY, _in_place(lambda own: (-_half(own, 64),))),
}
_STORED = {number: (name, 1, size) for number, (name, size) in FLOATS.items()} | {
    each.number: (name, each.weights, each.block_bytes) for name, each in TYPES.items()
}


def stored_type(number: int, owner: str) -> tuple[str, int, int]:
    """A type's name, and the weights and the bytes of its block."""
    if number not in _STORED:
        raise ModelError(
            f"{owner} has the type {UNSUPPORTED.get(number, number)}; only "
            f"{', '.join(name for name, *_ in _STORED.values())} load"
        )
    return _STORED[number]


class Blocks(QuantizedMatrix):
    expects_rounded_inputs = True

    def __init__(self, stored: StoredTensor) -> None:
        self.name, self.shape, self.stored = stored.name, stored.shape, stored
        self._type = TYPES[stored.dtype]
        self.scheme = self._type.scheme

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        step = PIECE_BYTES * self.stored.shape[0] // self.stored.size + 1
        for start in range(0, self.shape[0], step):
            count = min(step, self.shape[0] - start)
            data = self.stored.rows(self.first_row + start, count).read_bytes()
            yield self._rows(data.reshape(count, -1))

    def decoded(self, data: Array) -> Floats:
        """The weights in the bytes of some rows."""
        return dequantized(self.scheme, self._rows(data), math.prod(self.shape[1:]))

    def _rows(self, data: Array) -> QuantizedRows:
        blocks = data.reshape(len(data), -1, self._type.block_bytes)
        codes, *factors = (each.reshape(len(data), -1) for each in self._type.read(blocks))
        for numbers in factors:
            if not _is_finite(numbers):
                raise ModelError(f"tensor {self.name} gives values that are not finite")
        return QuantizedRows(codes, tuple(factors), self._type.packing)


def _is_finite(numbers: Array) -> bool:
    if numbers.dtype == np.float16:  # NumPy would convert each one.
        return bool((numbers.view(np.uint16) & 0x7FFF).max() < 0x7C00)
    return numbers.dtype.kind != "f" or bool(np.isfinite(numbers).all())
