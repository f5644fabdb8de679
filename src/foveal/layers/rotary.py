"""The frequencies of rotary position embeddings."""

import numpy as np

from foveal.arrays import Floats
from foveal.errors import ModelError
from foveal.weights.settings import Settings


def read_frequencies(config: Settings, head_dim: int) -> Floats:
    """Reads both the hub's `rope_theta` and `rope_scaling`, and the newer `rope_parameters`."""
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "default":
        raise ModelError(f"{config.origin}: RoPE scaling of type {kind!r} is not supported")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1.0)) != 1:
        raise ModelError(f"{config.origin}: partial_rotary_factor is not supported")
    theta = rope.get("rope_theta", config.get("rope_theta", 10_000.0))
    # Rounded to float32 where the reference rounds: a late position magnifies the last bit.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))
