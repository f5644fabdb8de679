"""A layer's experts on the GPU. Neighbours of one format are stacked, and take one launch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from foveal.backends.cuda.kernels import experts, rowwise
from foveal.backends.cuda.kernels.grouping import Groups, group
from foveal.backends.cuda.kernels.packed import Arrays, Format, Packed
from foveal.backends.cuda.kernels.quantized import Tile
from foveal.backends.cuda.matrices import Held, Plain, stacked
from foveal.backends.ops import Activation, Routing
from foveal.backends.torch.ops import Matrix


class Stack(NamedTuple):
    experts: slice
    weight: Packed
    bias: Tensor | None


class CudaExperts:
    def __init__(self, ups: Sequence[Matrix], downs: Sequence[Matrix], scales: Tensor) -> None:
        self._ups, self._downs, self._scales = _stacks(ups), _stacks(downs), scales
        self._numbers = torch.arange(len(scales), dtype=torch.int32, device=scales.device)
        self._widths = len(ups[0].parts[0]), len(downs[0].parts[0])

    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        activation: Activation,
        residual: Tensor | None,
    ) -> Tensor:
        choices, weights = experts.route(logits, self._scales, routing)
        groups, usual_rows = group(choices, self._numbers), choices.numel() / len(self._numbers)

        def product(x: Tensor, stacks: list[Stack], outputs: int) -> Tensor:
            out = weights.new_empty(choices.numel(), outputs)
            for own, weight, bias in stacks:
                members = Groups(groups.counts[own], groups.members[own])
                experts.expert_product(x, weight, bias, members, Tile.of(weight, usual_rows), out)
            return out

        gates_and_ups = product(x, self._ups, self._widths[0])
        inner = rowwise.epilogue(gates_and_ups, None, activation, True, None, x.dtype)
        return experts.combine(product(inner, self._downs, self._widths[1]), weights, residual)


def _stacks(matrices: Sequence[Matrix]) -> list[Stack]:
    weights, stacks = [_as_packed(*matrix.parts) for matrix in matrices], []

    def kind(number: int) -> object:
        """A matrix with its own order of inputs stands alone."""
        weight = weights[number]
        types = [None if array is None else array.dtype for array in weight.arrays]
        return weight.format, types, weight.order is None or str(number)

    for _, run in groupby(range(len(weights)), kind):
        numbers = [*run]
        own = slice(numbers[0], numbers[-1] + 1)
        arrays = stacked([weight.arrays for weight in weights[own]])
        biases = [matrix.bias for matrix in matrices[own] if matrix.bias is not None]
        bias = torch.cat(biases) if biases else None
        stacks.append(Stack(own, replace(weights[own.start], arrays=arrays), bias))
    return stacks


def _as_packed(part: Held) -> Packed:
    if isinstance(part, Plain):
        return Packed(Arrays(part.values[: len(part)]), Format(part.inputs), part.values.dtype)
    return part
