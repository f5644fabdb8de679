"""The strided convolutions with which an audio encoder shrinks a spectrogram."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.utils.arrays import Floats, Indices

KERNEL = 3, 3  # The stride is 2, and one zero pads each side.
Layer: TypeAlias = Callable[[Ops, Tensor], Tensor]  # From a place's neighbours to its channels.


def halved(length: int, times: int = 1) -> int:
    return -(-length >> times)


@dataclass(frozen=True)
class Subsampling:
    """Each place in time and frequency is a row, so a convolution is a gather and a product."""

    layers: Sequence[Layer]
    channels: Sequence[int]  # Of each layer's output.
    # Whether the kernels' first axis is time, and a frame's features go by bin and then channel.
    is_time_first: bool

    def __call__(self, ops: Ops, pieces: Sequence[tuple[Floats, range]]) -> Tensor:
        """Each piece is a spectrogram and the output frames to compute of it. They are joined.

        Short pieces keep the neighbours, which are nine times the activations, in the cache.
        """
        depth, total = len(self.layers), sum(len(frames) for _, frames in pieces)
        bins, done = halved(pieces[0][0].shape[1], depth), 0
        joined = ops.tensor(np.zeros((total, bins * self.channels[-1]), np.float32))
        for features, frames in pieces:
            places = np.arange(len(frames) * bins, dtype=np.int32).reshape(-1, bins)
            x = self._output(ops, features, depth, frames)
            x = ops.gather_rows(x, ops.tensor(places), interleaves=not self.is_time_first)
            rows = np.arange(done, done := done + len(frames), dtype=np.int32)
            ops.scatter_rows(joined, ops.tensor(rows), x)
        return joined

    def _output(self, ops: Ops, features: Floats, depth: int, frames: range) -> Tensor:
        """These frames after `depth` layers, and then one row of zeros, which pads the next."""
        if not depth:
            values = np.append(features[frames.start : frames.stop], np.float32(0))
            return ops.tensor(values[:, None])
        length, bins = (halved(side, depth - 1) for side in features.shape)
        read = range(max(2 * frames.start - 1, 0), min(2 * frames.stop, length))
        x, taps = self._output(ops, features, depth - 1, read), self._taps(frames, read, bins)
        x = self.layers[depth - 1](ops, ops.gather_rows(x, ops.tensor(taps), interleaves=True))
        last = np.array([len(taps) - 1], np.int32)
        zeros = np.zeros((1, self.channels[depth - 1]), np.float32)
        ops.scatter_rows(x, ops.tensor(last), ops.tensor(zeros))
        return x

    def _taps(self, frames: range, read: range, bins: int) -> Indices:
        """For each output place, and one more, the input rows under the kernel."""
        offsets = np.indices(KERNEL, np.int32).reshape(2, -1) - 1
        in_time, in_bins = offsets if self.is_time_first else offsets[::-1]
        frame = 2 * np.array(frames, np.int32)[:, None, None] + in_time - read.start
        bin_ = np.arange(0, bins, 2, dtype=np.int32)[:, None] + in_bins
        is_inside = (frame >= 0) & (frame < len(read)) & (bin_ >= 0) & (bin_ < bins)
        taps = np.where(is_inside, frame * bins + bin_, len(read) * bins).reshape(-1, len(in_time))
        return np.concatenate([taps, taps[:1]])


def sinusoids(positions: int, width: int) -> Floats:
    """Each position's sines, then its cosines, at rates from 1 down to 1 / 10,000."""
    angles = np.arange(positions)[:, None] * np.geomspace(1, 1e-4, width // 2)
    return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
