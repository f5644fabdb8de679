"""A quantized matrix that stays packed, and is decoded whole for each use."""

import numpy as np
import torch
from torch import Tensor

from foveal.backends.quantized import INPUT_GROUP, QuantizedMatrix
from foveal.utils.arrays import Array


class QuantizedWeight:
    def __init__(self, matrix: QuantizedMatrix) -> None:
        self._scheme, self._inputs = matrix.scheme, matrix.shape[1]
        self.rounds_inputs = matrix.scheme.rounds_inputs
        pieces = [(self._packed(r.codes), r.scales, r.splits) for r in matrix.quantized_pieces()]
        columns = (torch.from_numpy(np.concatenate(column)) for column in zip(*pieces, strict=True))
        self._codes, self._scales, self._splits = columns

    def decoded(self) -> Tensor:
        table, block, straddles, *_ = self._scheme
        if table is None:
            values = self._codes.view(torch.int8).float()
        else:
            codes = torch.stack([self._codes >> 4, self._codes & 15], dim=2).flatten(1)
            values = torch.tensor(table)[codes[:, : self._inputs].int()]
        skipped = (block - self._splits[:, None]) * straddles
        return values * self._scales.gather(1, (torch.arange(self._inputs) + skipped) // block)

    def _packed(self, codes: Array) -> Array:
        if self._scheme.table is None:
            return codes.copy()
        even = np.pad(codes, ((0, 0), (0, self._inputs % 2)))
        return np.asarray(even[:, 0::2] << 4 | even[:, 1::2])


def rounded_inputs(x: Tensor) -> Tensor:
    groups = []
    for group in torch.split(x, INPUT_GROUP, dim=1):
        peak = group.abs().amax(dim=1, keepdim=True)
        inverse = torch.where(peak > 0, torch.tensor(127.0) / peak, 0)  # `127 / peak` rounds twice.
        groups.append(torch.round(group * inverse) * (peak / 127))
    return torch.cat(groups, dim=1)


def quantize(values: Tensor, table: Tensor, block: int) -> tuple[Tensor, Tensor]:
    blocks = torch.nn.functional.pad(values, (0, -len(values) % block)).reshape(-1, block)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    shares = blocks * torch.where(scales > 0, 1 / scales, 0)
    codes = torch.bucketize(shares, (table[:-1] + table[1:]) / 2)
    return codes.byte().flatten()[: len(values)], scales[:, 0]
