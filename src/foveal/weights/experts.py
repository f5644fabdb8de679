"""Gives each expert tensors of its own, where a checkpoint stacks a layer's experts in one.

Quantizing, cutting and loading then treat an expert as they treat any linear layer.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from foveal.backends.quantized import QuantizedMatrix
from foveal.errors import ModelError
from foveal.utils.arrays import Array
from foveal.weights.cuts import AlternateRows
from foveal.weights.quant.layers import Reader, Stored
from foveal.weights.safetensors_file import StoredTensor

STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_bias|_blocks|_scales|_scale_inv)?")
SUFFIXES = {
    None: "weight",
    "_bias": "bias",
    "_blocks": "blocks",
    "_scales": "scales",
    "_scale_inv": "weight_scale_inv",
}


@dataclass(frozen=True)
class Rearranged(StoredTensor):
    """Some rows of a stored tensor, or of its transpose. It is small enough to read whole."""

    whole: StoredTensor
    picked: range
    is_transposed: bool

    def pieces(self, columns: range | None = None) -> Iterator[Array]:
        values = self._values(self.whole.read_bytes().view(self.whole.stored_type))
        yield np.ascontiguousarray(values[:, columns.start : columns.stop] if columns else values)

    def rows(self, start: int, count: int) -> "Rearranged":
        size = self.size // self.shape[0] * count
        picked = self.picked[start : start + count]
        return replace(self, shape=(count, *self.shape[1:]), size=size, picked=picked)

    def read_bytes(self, start: int = 0, count: int | None = None) -> Array:
        item_bytes = self.size // math.prod(self.shape)
        values = self._values(self.whole.read_bytes().view(f"u{item_bytes}"))
        return values.ravel().view(np.uint8)[start:][:count]

    def _values(self, flat: Array) -> Array:
        self.require_size(len(flat) == math.prod(self.whole.shape))
        matrix, rows = flat.reshape(self.whole.shape[0], -1), self.picked
        return (matrix.T if self.is_transposed else matrix)[rows.start : rows.stop : rows.step]


def read_by_expert(
    read: Reader, stored: Mapping[str, StoredTensor], interleaves: bool
) -> dict[str, Stored]:
    """An expert's gate and up rows may be quantized as one layer, which is cut once it is read."""
    tensors = read(unstacked(stored, interleaves))
    for name in [name for name in tensors if interleaves and ".gate_up_proj." in name]:
        fused = tensors.pop(name)
        for first, part in enumerate((".gate_proj.", ".up_proj.")):
            tensors[name.replace(".gate_up_proj.", part)] = _alternate_rows(fused, first)
    return tensors


def _alternate_rows(whole: Stored, first: int) -> Stored:
    if not (whole.shape and all(whole.shape)) or whole.shape[0] % 2:
        raise ModelError(f"tensor {whole.name} has the shape {list(whole.shape)}")
    if isinstance(whole, QuantizedMatrix):
        return AlternateRows(whole, first)
    return _picked(whole, range(first, whole.shape[0], 2), is_transposed=False)


def unstacked(tensors: Mapping[str, StoredTensor], interleaves: bool) -> dict[str, StoredTensor]:
    """The gate's rows come before the up rows, unless the checkpoint `interleaves` them."""
    result = {}
    for name, tensor in tensors.items():
        if not (match := STACKED.fullmatch(name)) or len(tensor.shape) < 2 or 0 in tensor.shape:
            result[name] = tensor
            continue
        scope, projection, kind = match.groups()
        is_transposed = kind in (None, "_scale_inv") and _is_transposed(tensors, scope)
        count = tensor.shape[1 + is_transposed]
        halves = (range(0, count, 2), range(1, count, 2))
        if not interleaves:
            halves = (range(count // 2), range(count // 2, count))
        parts = (
            {"down": range(count)}
            if projection == "down"
            else dict(zip(("gate", "up"), halves, strict=True))
        )
        for expert in range(tensor.shape[0]):
            whole = replace(tensor.rows(expert, 1), shape=tensor.shape[1:])
            for part, rows in parts.items():
                own = _picked(whole, rows, is_transposed)
                result[f"{scope}.{expert}.{part}_proj.{SUFFIXES[kind]}"] = own
    return result


def _is_transposed(tensors: Mapping[str, StoredTensor], scope: str) -> bool:
    """Whether weights are [expert, input, output]. No pair of shapes can be read both ways."""
    up, down = (tensors.get(f"{scope}.{name}_proj") for name in ("gate_up", "down"))
    if not (up and down and len(up.shape) == len(down.shape) == 3):
        return False
    return up.shape[1:] == (down.shape[2], 2 * down.shape[1])


def _picked(whole: StoredTensor, rows: range, is_transposed: bool) -> StoredTensor:
    if rows.step == 1 and not is_transposed:
        return whole.rows(rows.start, len(rows))
    count, *rest = whole.shape[::-1] if is_transposed else whole.shape
    place = whole.path, whole.offset, whole.size // count * len(rows)
    return Rearranged(
        whole.name, whole.dtype, (len(rows), *rest), *place, whole, rows, is_transposed
    )
