"""Draws a step's tokens on the GPU, and reads nothing back but the tokens."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from foveal.backends.backend import Draw, LogitEdits
from foveal.backends.cuda.gpu import Gpu
from foveal.backends.cuda.kernels import drawing
from foveal.backends.torch.sampling import pool
from foveal.utils.arrays import Array

TEMPERATURES = 1e-30, 1e30  # Between these, float32 holds a temperature and its floor.
LEAST_SHARE = 1e-37  # This is min_p's default, since float32 would lose a smaller weight.


def sample(gpu: Gpu, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    logits = logits[: len(draws)]
    if edits := {row: draw.edits for row, draw in enumerate(draws) if draw.edits}:
        logits = _edited(gpu, logits, edits)
    largest, tokens = logits.max(dim=1)
    if any(draw.temperature for draw in draws):
        drawing.draw(logits, largest, gpu.upload(_settings(draws, logits.shape[1])), tokens)
    return torch.where(largest.isfinite(), tokens, -1)


def _settings(draws: Sequence[Draw], size: int) -> Array:
    settings = np.fromiter(chain(*[draw[:5] for draw in draws]), np.float64).reshape(-1, 5)
    temperature, min_p, top_k, *_ = settings.T
    np.clip(temperature, *TEMPERATURES, out=temperature, where=temperature > 0)
    min_p[:] = temperature * np.log(np.maximum(min_p, LEAST_SHARE))
    top_k[top_k == 0] = size
    return settings.astype(np.float32)


def _edited(gpu: Gpu, logits: Tensor, edits: dict[int, LogitEdits]) -> Tensor:
    """Applies masks, biases and penalties to a copy, each kind to all the rows at once."""
    # The copy keeps the rows' stride, for which the kernel has been compiled.
    size = logits.stride(0)
    flat = logits.new_empty(len(logits) * size)
    edited = flat.view(-1, size)[:, : logits.shape[1]].copy_(logits)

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
    for row, each in edits.items():
        if each.pooled_from:
            pool(edited[row], each.pooled_from)
    return edited
