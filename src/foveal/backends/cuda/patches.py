"""Cuts a view into patches on the GPU, so that only its bytes are sent there."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from foveal.backends.cuda.gpu import Gpu
from foveal.media.views import Patching, View


def cut(gpu: Gpu, view: View, patching: Patching) -> Tensor:
    """Does what `View.patches` does."""
    size, depth, is_channels_last, blank_rows = patching
    (rows, columns), (scale, *statistics) = view.grid(size), view.normalization
    mean, std = (gpu.upload(np.array(each, np.float32)) for each in statistics)
    pixels = gpu.upload(view.pixels)[..., : rows * size, : columns * size, :]
    values = (pixels.float() * scale - mean) / std
    grid = values.reshape(-1, min(depth, view.frames), rows, size, columns, size, 3)
    patches = grid.expand(-1, depth, *grid.shape[2:]).permute(0, 2, 4, 1, 3, 5, 6)
    patches = patches if is_channels_last else patches.movedim(6, 3)
    return functional.pad(patches.reshape(-1, 3 * depth * size * size), (0, 0, blank_rows, 0))
