"""Products in bytes. A rotation spreads large values over many others, and then all are rounded."""

import torch
from torch import Tensor
from torch.nn import functional

from foveal.backends.torch.quantized import rounded_inputs

# As in csrc/kernels/rotation.h and csrc/formats/int8_matrix.h.
ROTATION, GRAIN, MOST_STEPS = 256, 64, 1024
HEAD_GRAIN = KEY_SAMPLE = 16


class Int8Weight:
    """Each input is multiplied by the root of its weights' norm, and they are divided by it."""

    def __init__(self, weight: Tensor) -> None:
        if not weight.isfinite().all():
            raise FloatingPointError
        self._roots = weight.norm(dim=0).sqrt()
        turned = rotated(torch.where(self._roots > 0, weight / self._roots, 0), GRAIN)
        depth = turned.shape[1]
        self._weight = rounded_inputs(turned, depth)
        self._block = -(-depth // (-(-depth // MOST_STEPS) * ROTATION)) * ROTATION

    def product(self, x: Tensor) -> Tensor:
        return rounded_inputs(rotated(x * self._roots, GRAIN), self._block) @ self._weight.T


def for_scores(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Both are [token, head, channel]. Keys first lose a sample's mean, which no softmax sees."""

    def rounded(x: Tensor) -> Tensor:
        turned = rotated(x.flatten(0, 1), HEAD_GRAIN)
        return torch.unflatten(rounded_inputs(turned, turned.shape[1]), 0, x.shape[:2])

    return rounded(q), rounded(k - k[torch.arange(KEY_SAMPLE) * len(k) // KEY_SAMPLE].mean(dim=0))


def rotated(x: Tensor, grain: int) -> Tensor:
    """Pads the rows, flips some signs, and multiplies runs of them by Hadamard matrices."""
    x = functional.pad(x, (0, -x.shape[1] % grain))
    size, squares = x.shape[1], torch.arange(1, x.shape[1] + 1).square() % 2**32
    flips = (squares * 0x9E3779B1 >> 31) % 2
    rest = [run for run in (128, 64, 32, 16) if size & run]
    runs = torch.split(x * (1 - 2 * flips), [ROTATION] * (size // ROTATION) + rest, dim=1)
    return torch.cat([run @ _hadamard(run.shape[1]) for run in runs], dim=1)


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return torch.div(matrix, size**0.5)
