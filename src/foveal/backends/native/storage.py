"""What the native back end's tensors and KV caches are made of."""

from dataclasses import dataclass

import numpy as np

from foveal.backends.native import _kernels, memory
from foveal.backends.ops import KVShape, Precision
from foveal.utils.arrays import Array

STORAGE: dict[Precision, type[np.generic]] = {"bfloat16": np.uint16, "float32": np.float32}


@dataclass(frozen=True, slots=True)
class Tensor:
    array: Array
    # In a recording, the number of the input whose row count this tensor shares.
    extent: int | None = None
    lease: memory.Lease | None = None

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value")


class KVCache:
    """A block holds all layers, so a lightly used cache touches only the start of its memory."""

    def __init__(self, shape: KVShape, blocks: int, dtype: type[np.generic]) -> None:
        self.head_dim = shape.head_dim
        width = shape.kv_heads * _kernels.kv_block_size(shape.head_dim)
        rows = memory.reserve(blocks * self.block_bytes(shape, dtype)).view(dtype)
        self.blocks = rows.reshape(blocks, -1)
        self.layers = [self.blocks[:, i * width : (i + 1) * width] for i in range(shape.layers)]

    @staticmethod
    def block_bytes(shape: KVShape, dtype: type[np.generic]) -> int:
        head = _kernels.kv_block_size(shape.head_dim)
        size = memory.size_of((shape.layers, shape.kv_heads, head), dtype)
        # An odd number of pages spreads one head's blocks over all the sets of a cache.
        return (-(-size // memory.PAGE) | 1) * memory.PAGE
