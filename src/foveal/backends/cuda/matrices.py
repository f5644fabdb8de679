"""Weights on the GPU, and their products."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias, cast

import torch
from torch import Tensor

from foveal.backends.backend import Part, StoredMatrix
from foveal.backends.cuda.gpu import Gpu
from foveal.backends.cuda.kernels.packed import Packed, aligned, aligned_size, decoded
from foveal.backends.cuda.kernels.quantized import Tile, quantized_product
from foveal.backends.cuda.packing import load_packed
from foveal.backends.quantized import QuantizedMatrix

# With more rows it pays to decode a matrix once, for cuBLAS. A head is too large to hold twice.
FEW_ROWS = 128
MOST_DECODED = 1 << 28


@dataclass(frozen=True)
class Plain:
    values: Tensor  # Zeros pad both axes, since cuBLAS is slow on rows that are not aligned.
    outputs: int
    inputs: int

    def __len__(self) -> int:
        return self.outputs

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.values[:, : self.inputs][rows]


Held: TypeAlias = Plain | Packed


def load_parts(
    gpu: Gpu, parts: Sequence[Part], dtype: torch.dtype, rounds_inputs: bool
) -> list[Held]:
    """Loads a layer's parts. Adjacent parts of one format are fused, and so take one GEMM."""
    runs = groupby(parts, lambda part: part.scheme if isinstance(part, QuantizedMatrix) else None)
    return [
        load_packed(gpu, cast(list[QuantizedMatrix], [*run]), dtype, rounds_inputs)
        if scheme
        else _load_plain(gpu, cast(list[StoredMatrix], [*run]), dtype)
        for scheme, run in runs
    ]


def product(gpu: Gpu, x: Tensor, parts: Iterable[Held], rows: int) -> Tensor:
    """Returns each part's float32 product, side by side, by the kernels that suit `rows` rows."""
    each = [_product(gpu, x, part, rows)[:, : len(part)] for part in parts]
    return each[0] if len(each) == 1 else torch.cat(each, dim=1)


def _product(gpu: Gpu, x: Tensor, part: Held, rows: int) -> Tensor:
    if isinstance(part, Plain):
        return _cublas(aligned(x), part.values)
    may_decode = len(part) * part.format.depth <= MOST_DECODED and not part.format.rounds_inputs
    if rows > FEW_ROWS and may_decode:
        return _cublas(part.inputs(x), decoded(part)[: aligned_size(len(part))])
    return quantized_product(x, part, Tile.of(part, rows), gpu.programs)


def _cublas(x: Tensor, weight: Tensor) -> Tensor:
    if x.dtype == torch.float32:
        return x @ weight.T
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def _load_plain(gpu: Gpu, parts: Sequence[StoredMatrix], dtype: torch.dtype) -> Plain:
    outputs, inputs = sum(part.shape[0] for part in parts), math.prod(parts[0].shape[1:])
    shape = aligned_size(outputs), aligned_size(inputs)
    matrix, row = torch.zeros(shape, dtype=dtype, device=gpu.device), 0
    for part in parts:
        for piece in part.pieces():
            matrix[row : row + len(piece), :inputs] = gpu.upload_floats(piece)
            row += len(piece)
    return Plain(matrix, outputs, inputs)
