"""Runs one function of ops on the native back end and on its reference."""

import numpy as np
import torch

from foveal.backends.native import chosen_isa
from foveal.backends.torch import TorchOps


def normal(*shape, seed=0, scale=1.0):
    """Values that bf16 holds exactly, so that only the sums can differ from the reference."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * scale
    return torch.from_numpy(values).bfloat16().float().numpy()


def indices(values):
    return np.array(values, np.int32)


def run(ops, function, *arrays):
    return ops.to_numpy(function(ops, *map(ops.tensor, arrays)))


def assert_matches(native, function, *arrays, tolerance=2e-5):
    expected = run(TorchOps(native.precision), function, *arrays)
    np.testing.assert_allclose(run(native, function, *arrays), expected, tolerance, tolerance)


def multiplies_bf16(native):
    has_pairs = any(kind in chosen_isa() for kind in ("bf16", "amx", "zen"))
    return native.precision == "bfloat16" and has_pairs
