"""Quantizes 16-bit layers to signed bytes, for products that round their inputs too."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from foveal.backends.ops import Ops
from foveal.backends.quantized import QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.errors import ModelError
from foveal.utils.arrays import to_float32
from foveal.weights.mistral import Plain


class W8A8(QuantizedMatrix):
    """Each output has one scale, which takes its largest weight to 127."""

    def __init__(self, name: str, stored: Plain, ops: Ops, count: Callable[[int], None]) -> None:
        self.shape, self.period = stored.shape, stored.period
        self.scheme = QuantScheme(None, math.prod(stored.shape[1:]), rounds_inputs=True)
        self.name, self._stored, self._count = name, stored, count

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        for rows in map(to_float32, self._stored.rows(self.first_row, self.shape[0]).pieces()):
            scales = np.maximum(rows.max(axis=1), -rows.min(axis=1))[:, None] / np.float32(127)
            if not np.isfinite(scales).all():
                raise ModelError(f"tensor {self.name} holds NaN or infinity")
            rows /= np.where(scales > 0, scales, 1)
            codes = np.rint(rows, out=rows).astype(np.int8).view(np.uint8)
            self._count(rows.size)
            yield QuantizedRows(codes, scales, np.full(len(rows), rows.shape[1], np.int32))
