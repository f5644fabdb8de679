"""Weights on the GPU, and their products."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from foveal.backends.cuda.gpu import Gpu
from foveal.backends.cuda.kernels.lookup import lookup_ptx
from foveal.backends.cuda.kernels.quantized import Packed, can_pack, pack, quantized_product
from foveal.backends.ops import Part, StoredMatrix
from foveal.backends.quantized import QuantizedMatrix, QuantizedRows, QuantScheme
from foveal.backends.torch.quantized import QuantizedWeight
from foveal.utils.arrays import Array

Held: TypeAlias = Tensor | Packed | QuantizedWeight


def load_parts(gpu: Gpu, parts: Sequence[Part], dtype: torch.dtype) -> list[Held]:
    """Loads a layer's parts. Adjacent parts of one format are fused, and so take one GEMM."""
    held: list[Held] = []
    for scheme, run in groupby(
        parts, lambda p: p.scheme if isinstance(p, QuantizedMatrix) else None
    ):
        if scheme is None:
            held.append(_load_plain(gpu, cast(list[StoredMatrix], list(run)), dtype))
        elif can_pack(scheme):
            held.append(_load_quantized(gpu, scheme, cast(list[QuantizedMatrix], list(run)), dtype))
        else:
            held += (QuantizedWeight(cast(QuantizedMatrix, part), gpu.device) for part in run)
    return held


def product(gpu: Gpu, x: Tensor, parts: Iterable[Held]) -> Tensor:
    """Multiplies x by each part, and returns the float32 results side by side."""
    each = [_product(gpu, x, part) for part in parts]
    return each[0] if len(each) == 1 else torch.cat(each, dim=1)


def _product(gpu: Gpu, x: Tensor, part: Held) -> Tensor:
    if isinstance(part, Packed):
        return quantized_product(x, part, gpu.programs)
    if isinstance(part, QuantizedWeight):
        return _cublas(part.inputs(x), part[:].to(x.dtype))
    return _cublas(x, part)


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
    def laid_out(rows: QuantizedRows) -> tuple[Array, ...]:
        codes = pack(rows.packing.unpack(rows.codes, parts[0].depth), scheme)
        splits = np.zeros(0, np.int32) if rows.splits is None else rows.splits
        return codes, scheme.multiplied_out(rows.factors)[0], splits

    pieces = [laid_out(rows) for part in parts for rows in part.quantized_pieces()]
    codes, scales, splits = map(np.concatenate, zip(*pieces, strict=True))
    table = tuple(scheme.values.tolist()) if scheme.bits == 4 else None
    is_wide = dtype == torch.float32
    return Packed(
        gpu.upload(codes),
        gpu.upload(scales),
        gpu.upload(splits) if scheme.straddles else None,
        gpu.upload(np.array(table, np.float32)) if table and is_wide else None,
        lookup_ptx(table, dtype) if table and not is_wide else None,
        scheme.block,
        gpu.upload(scheme.values if table else np.roll(scheme.values, 128)),
        parts[0].depth,
    )
