"""Quantizes 16-bit weights while they load, by rounding to the nearest code."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from foveal.backends.backend import Backend
from foveal.backends.bit_packing import SIGNED_BYTES
from foveal.backends.quantized import Factor, QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.errors import ModelError
from foveal.utils.arrays import Array, Floats, to_float32
from foveal.weights.quant.bitsandbytes.nf4 import NF4
from foveal.weights.safetensors_file import StoredTensor

GROUP = 32


class Nearest(QuantizedMatrix):
    def __init__(
        self, name: str, stored: StoredTensor, ops: Backend, count: Callable[[int], None]
    ) -> None:
        self.name, self.shape = name, stored.shape
        self.scheme, self._stored, self._ops, self._count = self._scheme(), stored, ops, count

    def quantized_pieces(self) -> Iterator[QuantizedRows]:
        for rows in map(to_float32, self._stored.rows(self.first_row, self.shape[0]).pieces()):
            peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))[:, None]
            if not np.isfinite(peaks).all():
                raise ModelError(f"tensor {self.name} holds NaN or infinity")
            self._count(rows.size)
            yield self._quantized(rows, peaks)

    def _scheme(self) -> QuantScheme:
        return QuantScheme(8, (Factor("F32", self.shape[1]),))

    @abstractmethod
    def _quantized(self, rows: Floats, peaks: Floats) -> QuantizedRows:
        """`peaks` has each row's largest magnitude. `rows` may be overwritten."""


class W8A8(Nearest):
    """Each output has one scale, which takes its largest weight to 127."""

    expects_rounded_inputs = True

    def _quantized(self, rows: Floats, peaks: Floats) -> QuantizedRows:
        scales = peaks / np.float32(127)
        return QuantizedRows(_bytes(rows, scales), (scales,), SIGNED_BYTES)


class W8A16(Nearest):
    """Each group has such a scale. A row that has no whole number of groups is one."""

    def _scheme(self) -> QuantScheme:
        return QuantScheme(8, (Factor("BF16", self.shape[1] if self.shape[1] % GROUP else GROUP),))

    def _quantized(self, rows: Floats, peaks: Floats) -> QuantizedRows:
        groups = rows.reshape(len(rows), -1, self.scheme.block)
        exact = abs(groups).max(axis=2) / np.float32(127)
        scales = ((exact.view(np.uint32) + 0xFFFF) >> 16).astype(np.uint16)  # It is rounded up.
        codes = _bytes(groups, to_float32(scales)[..., None]).reshape(rows.shape)
        return QuantizedRows(codes, (scales,), SIGNED_BYTES)


def _bytes(values: Floats, scales: Floats) -> Array:
    values /= np.where(scales > 0, scales, 1)
    return np.rint(values, out=values).astype(np.int8).view(np.uint8)


class Fp8(Nearest):
    """Each output has one scale, which takes its largest weight to 448."""

    def _scheme(self) -> QuantScheme:
        return super()._scheme()._replace(is_fp8=True)

    def _quantized(self, rows: Floats, peaks: Floats) -> QuantizedRows:
        scales = peaks / np.float32(448)
        sizes = abs(rows) / np.where(scales > 0, scales, 1)
        bits = sizes.view(np.uint32)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)  # Ties go to even.
        codes = np.where(sizes < 2**-6, np.rint(sizes * 512).astype(np.uint32), normal)
        signs = np.signbit(rows).view(np.uint8) << 7
        return QuantizedRows(codes.astype(np.uint8) | signs, (scales,))


class W4A16(Nearest):
    """Each group has the scale and the zero point that a short search finds best."""

    def _scheme(self) -> QuantScheme:
        scales, zeros = Factor("BF16", GROUP), Factor("U4", GROUP)
        return QuantScheme(4, (scales,), (zeros,), has_zero_points=True)

    def _quantized(self, rows: Floats, peaks: Floats) -> QuantizedRows:
        codes, scales, zeros = self._ops.quantize_groups(rows.reshape(-1, GROUP))
        factors = (each.reshape(len(rows), -1) for each in (scales, zeros))
        return QuantizedRows(codes.reshape(rows.shape), tuple(factors))


# By the value of the option `quantization`: the matrix, and its name on the progress bar.
METHODS: dict[str, tuple[type[NF4 | Nearest], str]] = {
    "w8a16": (W8A16, "8 bits"),
    "w8a8": (W8A8, "8 bits"),
    "w4a16": (W4A16, "4 bits"),
    "fp8": (Fp8, "FP8"),
    "bitsandbytes": (NF4, "NF4"),
}


class Quantizer:
    """Wraps plain tensors as quantized ones, and shows the progress through `total` weights."""

    def __init__(self, ops: Backend, method: str | None = None, total: int = 0) -> None:
        self._ops, self._total = ops, total
        self._bar: Any = None
        self._title = f"Quantizing to {METHODS[method][1]}" if method else ""

    def __call__(self, name: str, stored: StoredTensor, method: str) -> QuantizedMatrix:
        needs_bytes = method == "w4a16" and stored.shape[1] % GROUP
        return (W8A16 if needs_bytes else METHODS[method][0])(name, stored, self._ops, self.count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._bar is not None:
            if error is None:  # A rank takes only its share.
                self._bar.total = self._bar.n
            self._bar.close()

    def count(self, weights: int) -> None:
        if self._bar is None:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=self._total, desc=self._title, unit=" weights", unit_scale=True)
        self._bar.update(weights)
