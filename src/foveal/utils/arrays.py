"""Names for the NumPy arrays that pass between the layers."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.int32]


def _e4m3() -> Floats:
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    sizes[-1] = np.nan
    return np.asarray(np.concatenate([sizes, -sizes]), np.float32)


E4M3 = _e4m3()  # The value of each byte as FP8, which has no infinity.


def to_float32(stored: Array) -> Floats:
    """Copies a checkpoint's values to float32, where uint16 stands for bf16."""
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def unpack_bits(packed: bytes, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(packed, np.uint8), count=count, bitorder="little").view(bool)


def round_to_bfloat16(values: Array | float) -> Array:
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 256), exponents - 8))


def clear_winners(rows: Floats, lead: float = 1e-4) -> list[int] | None:
    """Each row's argmax, or None unless each top value leads by `lead` * max(1, |top|)."""
    winners: list[int] = rows.argmax(axis=1).tolist()
    for row, winner in zip(rows, winners, strict=True):
        top = float(row[winner])
        if np.count_nonzero(row >= top - lead * max(1, abs(top))) != 1:  # NaN and inf end here.
            return None
    return winners


def runs(starts: Indices, counts: Indices) -> Indices:
    """Joins the ranges of these starts and lengths."""
    shifts = starts - counts.cumsum(dtype=np.int32) + counts
    return np.asarray(np.arange(counts.sum()) + shifts.repeat(counts), np.int32)
