"""The recurrent layers, token by token."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from foveal.backends.ops import Paging, StateShape


class States(NamedTuple):
    inputs: Tensor  # [layer, slot, earlier row, channel]
    matrices: Tensor  # [layer, slot, head, key, value]

    @staticmethod
    def shapes(shape: StateShape) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (shape.taps - 1, shape.channels), (shape.heads, shape.key_dim, shape.value_dim)

    @classmethod
    def slot_bytes(cls, shape: StateShape) -> int:
        return 4 * shape.layers * sum(map(math.prod, cls.shapes(shape)))

    @classmethod
    def new(cls, shape: StateShape, slots: int, device: torch.device | None) -> "States":
        parts = [torch.empty(shape.layers, slots, *s, device=device) for s in cls.shapes(shape)]
        for part in parts:
            part[:, 0] = 0
        return cls(*parts)


def causal_conv(x: Tensor, weight: Tensor, has_silu: bool, paging: Paging, layer: int) -> Tensor:
    def step(earlier: Tensor, row: int) -> tuple[Tensor, Tensor]:
        window = torch.cat([earlier, x[row, None]])
        return window[1:], (window * weight).sum(dim=0)

    paging, layer = paging.of_layer(layer)
    out = _scan(step, paging.cache.inputs[layer], paging)
    return functional.silu(out) if has_silu else out


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decays: Tensor, betas: Tensor, paging: Paging, layer: int
) -> Tensor:
    paging, layer = paging.of_layer(layer)
    states = paging.cache.matrices[layer]
    _, heads, key_dim, value_dim = states.shape
    q, k, v = (x.reshape(len(x), -1, 1, n) for x, n in ((q, key_dim), (k, key_dim), (v, value_dim)))
    q, k = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (q, k))

    def step(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = state * decays[row, :, None, None]
        state = state + k[row].mT * ((v[row] - k[row] @ state) * betas[row, :, None, None])
        return state, (q[row] @ state).flatten()

    return _scan(step, states, paging)


def _scan(
    step: Callable[[Tensor, int], tuple[Tensor, Tensor]], states: Tensor, paging: Paging
) -> Tensor:
    """`step` takes a state and a row's number, and gives the next state and the row's output."""
    slots, outputs = paging.block_ids.tolist(), []
    for first_row, count, *_ in paging.sequences.tolist():
        state = states[slots[first_row][0]]
        for row in range(first_row, first_row + count):
            state, output = step(state, row)
            outputs.append(output)
            if target := slots[row][1]:
                states[target] = state
    return torch.stack(outputs)
