"""Draws a step's tokens on the GPU, and reads nothing back but the tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foveal.backends.cuda.gpu import Gpu
from foveal.backends.ops import Draw, LogitEdits
from foveal.utils.arrays import Array

SLICE_LOGITS = 1 << 23  # Logits sampled at once. Sorting takes some 40 bytes for each.
# Weights are summed as integers: in a parallel sum of floats, a weight of zero could gain mass.
UNIT = 2.0**40
COLDEST = 1e-30  # The floor of the temperature, which is still not zero as a float32.


def sample(gpu: Gpu, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    logits, size = logits[: len(draws)], max(1, SLICE_LOGITS // logits.shape[1])
    if edits := {row: draw.edits for row, draw in enumerate(draws) if draw.edits}:
        logits = _edited(gpu, logits, edits)
    largest, tokens = logits.max(dim=1)
    for start in range(0, len(draws), size):
        rows = slice(start, start + size)
        if any(draw.temperature for draw in draws[rows]):
            tokens[rows] = _drawn(
                gpu, logits[rows] - largest[rows, None], draws[rows], tokens[rows]
            )
    drawn: list[int] = gpu.download(torch.where(largest.isfinite(), tokens, -1)).tolist()
    return drawn


def _drawn(gpu: Gpu, below_top: Tensor, draws: Sequence[Draw], greedy: Tensor) -> Tensor:
    """Samples from logits minus their maximum. min_p, top_k and top_p each set a cut-off."""
    size = below_top.shape[1]
    settings = [
        (
            d.temperature,
            d.temperature * math.log(d.min_p) if d.min_p else -math.inf,
            min(d.top_k or size, size),
            d.top_p,
            d.uniform,
        )
        for d in draws
    ]
    columns = gpu.upload(np.array(settings, np.float64).T)[:, :, None]
    temperature, floor, top_k, top_p, uniform = columns
    divisor, floor = temperature.clamp(min=COLDEST).float(), floor.float()

    def mass(logits: Tensor) -> Tensor:
        weights = torch.where(logits >= floor, (logits / divisor).exp() * UNIT, 0)
        return weights.long().cumsum(dim=1)

    if any(d.temperature and (0 < d.top_k < size or d.top_p < 1) for d in draws):
        falling = below_top.sort(dim=1, descending=True).values
        floor = floor.maximum(falling.gather(1, top_k.long() - 1))
        sums = mass(falling)
        last = torch.searchsorted(sums, (top_p * sums[:, -1:]).ceil().long())
        floor = floor.maximum(falling.gather(1, last.clamp(max=size - 1)))
    sums = mass(below_top)
    point = (uniform * sums[:, -1:]).long().minimum(sums[:, -1:] - 1)
    tokens = torch.searchsorted(sums, point, right=True)
    return torch.where(temperature[:, 0] > 0, tokens[:, 0], greedy)


def _edited(gpu: Gpu, logits: Tensor, edits: dict[int, LogitEdits]) -> Tensor:
    """Applies masks, biases and penalties to a copy, each kind to all the rows at once."""
    edited, size = logits.clone(), logits.shape[1]
    flat = edited.view(-1)

    def places(ids: dict[int, Array]) -> Tensor:
        return gpu.upload(
            np.concatenate([i.astype(np.int64) + row * size for row, i in ids.items()])
        )

    def values(parts: list[Array]) -> Tensor:
        return gpu.upload(np.concatenate(parts, dtype=np.float32))

    if allowed := {row: e.allowed for row, e in edits.items() if e.allowed is not None}:
        kept = flat[at := places(allowed)]
        edited.index_fill_(0, gpu.upload(np.array([*allowed])), -math.inf)
        flat[at] = kept
    if biased := {row: e.biased for row, e in edits.items() if len(e.biased)}:
        flat[places(biased)] += values([e.bias for e in edits.values()])
    if repeated := {row: e.repeated for row, e in edits.items() if len(e.repeated)}:
        penalty = values([np.full(len(e.repeated), e.repetition_penalty) for e in edits.values()])
        old = flat[at := places(repeated)]
        flat[at] = torch.where(old > 0, old / penalty, old * penalty)
    if penalized := {row: e.penalized for row, e in edits.items() if len(e.penalized)}:
        flat[places(penalized)] -= values([e.penalty for e in edits.values()])
    return edited
