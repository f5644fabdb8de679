"""What the native back end's tensors, matrices and KV caches are made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foveal.arrays import Array, Floats
from foveal.backends.native import _kernels, memory
from foveal.backends.ops import KVShape, Precision, StoredMatrix

PANEL = _kernels.PANEL
STORAGE: dict[Precision, type[np.generic]] = {"bfloat16": np.uint16, "float32": np.float32}


@dataclass(frozen=True, slots=True)
class Tensor:
    array: Array
    # In a recording, the number of the input whose row count this tensor shares.
    extent: int | None = None
    lease: memory.Lease | None = None

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value")


@dataclass(frozen=True, slots=True)
class Matrix:
    panels: Array  # See csrc/matrix.h.
    bias: Floats | None  # In the order of the panels.
    inputs: int
    outputs: int
    gated: bool


def pack_matrix(
    device: _kernels.Device,
    slabs: memory.Slabs,
    dtype: type[np.generic],
    parts: Sequence[StoredMatrix],
    bias: Floats | None,
    gated: bool,
) -> Matrix:
    inputs = math.prod(parts[0].shape[1:])
    groups = [[part] for part in parts] if gated else [parts]
    outputs = sum(part.shape[0] for part in groups[0])
    panels_each = -(-outputs // PANEL)
    panels = slabs.take((panels_each * len(groups), (inputs + inputs % 2) * PANEL), dtype)
    for first_panel, group in enumerate(groups):
        output = 0
        for piece in (piece for part in group for piece in part.pieces()):
            device.pack(panels, piece, output, first_panel, len(groups))
            output += len(piece)
    if bias is not None:
        padded = np.pad(bias.reshape(len(groups), outputs), ((0, 0), (0, -outputs % PANEL)))
        bias = padded.reshape(len(groups), panels_each, PANEL).swapaxes(0, 1).ravel()
    return Matrix(panels, bias, inputs, outputs, gated)


class KVCache:
    """A block holds all layers, so a lightly used cache touches only the start of its memory."""

    def __init__(self, shape: KVShape, blocks: int, dtype: type[np.generic]) -> None:
        self.head_dim = shape.head_dim
        width = shape.kv_heads * _kernels.kv_block_size(shape.head_dim)
        rows = memory.reserve(blocks * self.block_bytes(shape, dtype)).view(dtype)
        rows = rows.reshape(blocks, -1)
        self.layers = [rows[:, i * width : (i + 1) * width] for i in range(shape.layers)]

    @staticmethod
    def block_bytes(shape: KVShape, dtype: type[np.generic]) -> int:
        head = _kernels.kv_block_size(shape.head_dim)
        size = memory.size_of((shape.layers, shape.kv_heads, head), dtype)
        # An odd number of pages spreads one head's blocks over all the sets of a cache.
        return (-(-size // memory.PAGE) | 1) * memory.PAGE
