"""A quantized matrix that stays in its codes, and is decoded for each use."""

import numpy as np
import torch
from torch import Tensor

from foveal.backends.quantized import QuantizedMatrix, QuantizedRows
from foveal.utils.arrays import Array


class QuantizedWeight:
    def __init__(self, matrix: QuantizedMatrix) -> None:
        self._scheme, self._depth, self._outputs = matrix.scheme, matrix.depth, matrix.shape[0]
        columns = zip(*map(self._held, matrix.quantized_pieces()), strict=True)
        self._columns = [torch.tensor(np.concatenate(column)) for column in columns]
        self._values = torch.tensor(matrix.scheme.values)
        order = matrix.scheme.input_order
        self._order = None if order is None else torch.tensor(order)
        self.input_block = matrix.scheme.input_block

    def __len__(self) -> int:
        return self._outputs

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        """Decodes some rows. Their columns are in the order of `inputs`."""
        codes, skipped, scales, *minima = (column[rows] for column in self._columns)
        if self._scheme.bits <= 4:
            codes = torch.stack([codes >> 4, codes & 15], dim=2).flatten(1)
        blocks = (torch.arange(self._depth) + skipped) // self._scheme.block
        weights = self._values[codes[:, : self._depth].int()] * scales.gather(1, blocks)
        return weights - minima[0].gather(1, blocks) if minima else weights

    def inputs(self, x: Tensor) -> Tensor:
        """Reorders and rounds the inputs, as the scheme asks."""
        if self._order is not None:
            x = torch.nn.functional.pad(x, (0, 1))[:, self._order]
        return rounded_inputs(x, self.input_block) if self.input_block else x

    def _held(self, rows: QuantizedRows) -> list[Array]:
        scheme, codes = self._scheme, rows.packing.unpack(rows.codes, self._depth)
        if scheme.bits <= 4:
            even = np.pad(codes, ((0, 0), (0, self._depth % 2)))
            codes = even[:, 0::2] << 4 | even[:, 1::2]
        skipped = (
            np.zeros(len(codes), np.int32) if rows.splits is None else scheme.block - rows.splits
        )
        factors = [each for each in scheme.multiplied_out(rows.factors) if each is not None]
        return [codes, skipped[:, None], *factors]


def rounded_inputs(x: Tensor, block: int) -> Tensor:
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % block)).reshape(len(x), -1, block)
    peak = blocks.abs().amax(dim=2, keepdim=True)
    inverse = torch.where(peak > 0, torch.tensor(127.0) / peak, 0)  # `127 / peak` rounds twice.
    return (torch.round(blocks * inverse) * (peak / 127)).flatten(1)[:, : x.shape[1]]


def quantize(values: Tensor, table: Tensor, block: int) -> tuple[Tensor, Tensor]:
    blocks = torch.nn.functional.pad(values, (0, -len(values) % block)).reshape(-1, block)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    shares = blocks * torch.where(scales > 0, 1 / scales, 0)
    codes = torch.bucketize(shares, (table[:-1] + table[1:]) / 2)
    return codes.byte().flatten()[: len(values)], scales[:, 0]


def quantize_groups(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The candidates are those of csrc/kernels/quantizer.h. The scales are bf16's bits."""
    low = values.amin(dim=1, keepdim=True).clamp(max=0)
    high = values.amax(dim=1, keepdim=True).clamp(min=1e-30)
    least, best = torch.full_like(low, torch.inf), [torch.zeros_like(values), low, low]
    for share in (1.06, 1.02, 0.99, 0.96, 0.93, 0.90, 0.87, 0.83):
        scales = (share * ((high - low) / 15)).bfloat16().float()
        for middle in (7, 8):
            zeros = (middle - (high + low) / 2 * (1 / scales)).round().clamp(0, 15)
            codes = ((values * (1 / scales)).round() + zeros).clamp(0, 15)
            errors = ((codes - zeros) * scales - values).square().sum(dim=1, keepdim=True)
            pairs = zip((codes, scales, zeros), best, strict=True)
            best = [torch.where(errors < least, new, old) for new, old in pairs]
            least = torch.minimum(least, errors)
    return best[0].byte(), best[1][:, 0].bfloat16().view(torch.int16), best[2][:, 0].byte()
