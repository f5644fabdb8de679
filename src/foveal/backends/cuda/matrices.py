"""Weights on the GPU, and their products."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from foveal.backends.cuda.gpu import Gpu
from foveal.backends.cuda.kernels.lookup import lookup_ptx
from foveal.backends.cuda.kernels.quantized import Packed, pack, quantized_product
from foveal.backends.ops import Part, StoredMatrix
from foveal.backends.quantized import QuantizedMatrix, QuantScheme


def load_parts(gpu: Gpu, parts: Sequence[Part], dtype: torch.dtype) -> list[Tensor | Packed]:
    """Loads a layer's parts. Adjacent parts of one format are fused, and so take one GEMM."""
    runs = groupby(parts, lambda part: part.scheme if isinstance(part, QuantizedMatrix) else None)
    return [
        _load_quantized(
            gpu, scheme, [part for part in run if isinstance(part, QuantizedMatrix)], dtype
        )
        if scheme
        else _load_plain(
            gpu, [part for part in run if not isinstance(part, QuantizedMatrix)], dtype
        )
        for scheme, run in runs
    ]


def product(gpu: Gpu, x: Tensor, parts: Iterable[Tensor | Packed]) -> Tensor:
    """Multiplies x by each part, and returns the float32 results side by side."""
    each = [
        quantized_product(x, part, gpu.programs) if isinstance(part, Packed) else _cublas(x, part)
        for part in parts
    ]
    return each[0] if len(each) == 1 else torch.cat(each, dim=1)


def _cublas(x: Tensor, weight: Tensor) -> Tensor:
    if x.dtype == torch.float32:
        return x @ weight.T
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def _load_plain(gpu: Gpu, parts: Sequence[StoredMatrix], dtype: torch.dtype) -> Tensor:
    outputs, inputs = sum(part.shape[0] for part in parts), math.prod(parts[0].shape[1:])
    matrix, row = torch.empty(outputs, inputs, dtype=dtype, device=gpu.device), 0
    for part in parts:
        for piece in part.pieces():
            if piece.dtype == np.uint16:
                values = gpu.upload(piece.view(np.int16)).view(torch.bfloat16)
            else:
                values = gpu.upload(piece)
            matrix[row : row + len(piece)] = values
            row += len(piece)
    return matrix


def _load_quantized(
    gpu: Gpu, scheme: QuantScheme, parts: Sequence[QuantizedMatrix], dtype: torch.dtype
) -> Packed:
    pieces = [
        (pack(rows.codes, scheme), rows.scales.copy(), rows.splits.copy())
        for part in parts
        for rows in part.quantized_pieces()
    ]
    codes, scales, splits = map(np.concatenate, zip(*pieces, strict=True))
    table, is_wide = scheme.table, dtype == torch.float32
    return Packed(
        gpu.upload(codes),
        gpu.upload(scales),
        gpu.upload(splits) if scheme.straddles else None,
        gpu.upload(np.array(table, np.float32)) if table and is_wide else None,
        lookup_ptx(table, dtype) if table and not is_wide else None,
        scheme.block,
    )
