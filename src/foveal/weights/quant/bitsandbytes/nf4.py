"""Quantizes 16-bit layers to NF4, a few rows at a time."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from foveal.backends.backend import Backend
from foveal.errors import ModelError
from foveal.utils.arrays import Array, Floats, to_float32
from foveal.weights.mistral import Plain
from foveal.weights.quant.bitsandbytes.blocks import FourBit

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


class NF4(FourBit):
    def __init__(
        self, name: str, stored: Plain, ops: Backend, count: Callable[[int], None]
    ) -> None:
        super().__init__(stored.shape, TABLE, BLOCKSIZE)
        self.name, self._stored, self._ops, self._count = name, stored, ops, count
        self.period = math.lcm(self.period, stored.period)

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
