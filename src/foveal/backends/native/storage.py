"""What the native back end's tensors and caches are made of."""

from dataclasses import dataclass

import numpy as np

from foveal.backends.backend import KVShape
from foveal.backends.native import _kernels, memory
from foveal.backends.ops import BLOCK_TOKENS, Precision, StateShape
from foveal.errors import ModelError
from foveal.utils.arrays import Array, Floats, Indices, to_float32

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

    def __init__(self, shape: KVShape, blocks: Array) -> None:
        self.kv_heads, self.head_dim, self.blocks = shape.kv_heads, shape.head_dim, blocks
        width = shape.kv_heads * _kernels.kv_block_size(shape.head_dim, blocks.dtype == np.int8)
        self.layers = [blocks[:, i * width : (i + 1) * width] for i in range(shape.layers)]

    def memory(self, block: int) -> Array:
        return self.blocks[block, :].view(np.uint8)

    def keys(self, layer: int, blocks: Indices) -> Floats:
        """Undoes the order of a panel, in which a token has 32 bits of channels at a time."""
        heads = self.layers[layer][blocks].reshape(len(blocks), self.kv_heads, -1)
        panels = heads[..., : self.head_dim * BLOCK_TOKENS].view(np.uint32)
        words = panels.reshape(*heads.shape[:2], -1, BLOCK_TOKENS).transpose(0, 3, 1, 2)
        keys = words.copy().view(heads.dtype).reshape(-1, self.kv_heads, self.head_dim)
        if heads.dtype != np.int8:
            return to_float32(keys)
        scales = heads[..., _kernels.kv_block_size(self.head_dim) :].view(np.float32)
        return keys * scales[..., :BLOCK_TOKENS].swapaxes(1, 2).reshape(len(keys), -1, 1)

    @classmethod
    def new(cls, shape: KVShape, blocks: int, dtype: type[np.generic]) -> "KVCache":
        rows = memory.reserve(blocks * cls.block_bytes(shape, dtype)).view(dtype)
        return cls(shape, rows.reshape(blocks, -1))

    @staticmethod
    def block_bytes(shape: KVShape, dtype: type[np.generic]) -> int:
        if dtype is np.int8 and shape.head_dim % 4:
            raise ModelError(
                f"an 8-bit kv_cache_dtype needs a head size that 4 divides, not {shape.head_dim}"
            )
        head = _kernels.kv_block_size(shape.head_dim, dtype is np.int8)
        size = memory.size_of((shape.layers, shape.kv_heads, head), dtype)
        # An odd number of pages spreads one head's blocks over all the sets of a cache.
        return (-(-size // memory.PAGE) | 1) * memory.PAGE


class States:
    """A slot holds all layers, for the same reason."""

    def __init__(self, shape: StateShape, slots: int) -> None:
        self.key_dim, (inputs, matrices) = shape.key_dim, self._sizes(shape)
        values = memory.reserve(slots * self.slot_bytes(shape)).view(np.float32)
        self._slots = values.reshape(slots, -1)
        layers = values.reshape(slots, shape.layers, -1).swapaxes(0, 1)
        self.matrices, self.inputs = layers[..., :matrices], layers[..., matrices:][..., :inputs]

    def memory(self, slot: int) -> Array:
        return self._slots[slot, :].view(np.uint8)

    @classmethod
    def slot_bytes(cls, shape: StateShape) -> int:
        return shape.layers * -(-sum(cls._sizes(shape)) // 16) * 64  # Whole cache lines.

    @staticmethod
    def _sizes(shape: StateShape) -> tuple[int, int]:
        matrix = _kernels.delta_state_size(shape.key_dim, shape.value_dim)
        return (shape.taps - 1) * shape.channels, shape.heads * matrix
