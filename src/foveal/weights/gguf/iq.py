"""GGML's types of one to three bits that have a grid. Each function reads [row, block, byte].

It gives the parts of a `Grid`'s block, then the blocks' scales as nibbles, and their float.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.backends.grid import SIGN, Grid
from foveal.utils.arrays import Array

Parts = tuple[list[Array], Array, Array]


class GridType(NamedTuple):
    number: int
    block_bytes: int
    grid: Grid
    values: tuple[float, ...]  # Of each 4-bit code.
    span: int  # The weights that share a nibble of scale.
    unit: float  # The float is multiplied by this, which makes the values integers.
    read: Callable[[Array], Parts]


def _half(blocks: Array) -> Array:
    return blocks.view("<f2")[..., 0]


def _words(data: Array, kind: str = "<u4") -> Array:
    return np.ascontiguousarray(data).view(kind)


def _nibbles(data: Array) -> Array:
    return np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)


def _with_parity(signs: Array) -> Array:
    """Seven signs are stored. The eighth makes the number of minus signs even."""
    folded = signs ^ signs >> 4
    folded ^= folded >> 2
    folded ^= folded >> 1
    return np.asarray(signs | (folded & 1) * np.uint8(128))


def _signs_and_scales(words: Array) -> tuple[Array, Array]:
    """A word has four times seven signs, and a scale."""
    spread = sum(words << byte & 0x7F << 8 * byte for byte in range(4))
    return _with_parity(np.asarray(spread).view(np.uint8)), (words >> 28).astype(np.uint8)


def _iq2_xxs(blocks: Array) -> Parts:
    words = _words(blocks[..., 2:])
    signs, scales = _signs_and_scales(words[..., 1::2].copy())
    return [words[..., ::2].copy().view(np.uint8), signs], scales, _half(blocks)


def _iq2_xs(blocks: Array) -> Parts:
    low, rest = blocks[..., 2:66:2], blocks[..., 3:66:2].copy()
    high = np.packbits(rest & 1, axis=-1, bitorder="little")
    return [low, high, _with_parity(rest >> 1)], _nibbles(blocks[..., 66:]), _half(blocks)


def _iq2_s(blocks: Array) -> Parts:
    parts = [blocks[..., 2:34], blocks[..., 66:74], blocks[..., 34:66]]
    return parts, _nibbles(blocks[..., 74:]), _half(blocks)


def _iq3_xxs(blocks: Array) -> Parts:
    signs, scales = _signs_and_scales(_words(blocks[..., 66:]))
    return [blocks[..., 2:66], signs], scales, _half(blocks)


def _iq3_s(blocks: Array) -> Parts:
    return [blocks[..., 2:106]], _nibbles(blocks[..., 106:]), _half(blocks)


def _iq1_s(blocks: Array) -> Parts:
    """A word has four times three high bits, a scale, and the sign of all four entries."""
    words = _words(blocks[..., 34:], "<u2")
    high = sum(words << i & 7 << 4 * i for i in range(4)) | (words >> 15) * 0x8888
    scales = (words >> 12 & 7).astype(np.uint8)
    return [blocks[..., 2:34], high.view(np.uint8)], scales, _half(blocks)


def _iq1_m(blocks: Array) -> Parts:
    """A word has four scales of three bits, and a quarter of the float."""
    words = _words(blocks[..., 48:], "<u2")
    scales = np.stack([words >> shift & 7 for shift in (0, 3, 6, 9)], axis=-1).astype(np.uint8)
    half = np.asarray(sum(words[..., i] >> 12 << 4 * i for i in range(4)))
    return [blocks[..., :48]], scales, half.view("<f2")


def _grid(name: str, high_bits: int) -> Grid:
    digits = np.frombuffer(" ".join([*_GRIDS[name], ""]).encode(), np.uint8)
    return Grid(digits.reshape(-1, _GRIDS[name][0].index(" ") + 1)[:, :-1] - ord("0"), high_bits)


def _signed(*sizes: float) -> tuple[float, ...]:
    padded = (*sizes, *[0.0] * (SIGN - len(sizes)))
    return (*padded, *(-size for size in padded))


# These constants are GGML's. An entry is a word, with a digit for each of its levels.
_GRIDS = json.loads(Path(__file__).with_name("grids.json").read_text())
_IQ2, _IQ3_XXS = _signed(8, 25, 43), _signed(4, 12, 20, 28, 36, 44, 52, 62)
_IQ3_S = _signed(*range(1, 16, 2))
# These are -1, 0 and 1 in eighths. The sign adds an eighth, or takes one away.
_IQ1, _IQ1_GRID = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0), _grid("IQ1", 4)
GRID_TYPES = {
    "IQ1_S": GridType(19, 50, _IQ1_GRID, _IQ1, 32, 1 / 8, _iq1_s),
    "IQ1_M": GridType(29, 56, _IQ1_GRID, _IQ1, 16, 1 / 8, _iq1_m),
    "IQ2_XXS": GridType(16, 66, _grid("IQ2_XXS", 0), _IQ2, 32, 1 / 8, _iq2_xxs),
    "IQ2_XS": GridType(17, 74, _grid("IQ2_XS", 1), _IQ2, 16, 1 / 8, _iq2_xs),
    "IQ2_S": GridType(22, 82, _grid("IQ2_S", 2), _IQ2, 16, 1 / 8, _iq2_s),
    "IQ3_XXS": GridType(18, 98, _grid("IQ3_XXS", 0), _IQ3_XXS, 32, 1 / 4, _iq3_xxs),
    "IQ3_S": GridType(21, 110, _grid("IQ3_S", 1), _IQ3_S, 32, 1, _iq3_s),
}
