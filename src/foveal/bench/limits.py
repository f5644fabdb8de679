"""The most that this machine can multiply and read, on the threads that the engine would use."""

import itertools
import time
from typing import NamedTuple

import numpy as np

from foveal.backends.native import memory, open_device

READ_BYTES = 1 << 30  # Far beyond any cache.
MULTIPLY_REPEATS = 20_000_000
TRIALS = 3


class HardwareLimits(NamedTuple):
    flops: float  # Operations per second, by the instruction that multiplies bf16 weights.
    bandwidth: float  # Bytes per second.


def measure_limits(threads: int) -> HardwareLimits:
    """Each limit is the best of several trials, so that noise can only lower the engine's share."""
    device = open_device(threads)
    data = memory.reserve(READ_BYTES).view(np.float32)
    data.fill(1)  # Untouched pages would all be the one zero page.
    flops = bandwidth = 0.0
    for _ in range(TRIALS):
        start = time.perf_counter()
        done = device.multiply_only(MULTIPLY_REPEATS)
        flops = max(flops, done / (time.perf_counter() - start))
        for streams, prefetches in itertools.product((1, 2, 4, 8), (False, True)):
            start = time.perf_counter()
            device.read_only(data, streams, prefetches)
            bandwidth = max(bandwidth, READ_BYTES / (time.perf_counter() - start))
    return HardwareLimits(flops, bandwidth)
