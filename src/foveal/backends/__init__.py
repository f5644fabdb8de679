"""The Backend protocol and its implementations."""

import numpy as np

from foveal.backends.backend import Backend, opaque
from foveal.backends.ops import Precision
from foveal.errors import InputError
from foveal.utils.extras import needs_extra


def open_backend(
    name: str, precision: Precision, threads: int, has_8_bit_cache: bool = False
) -> Backend:
    if name != "torch":
        from foveal.backends.native import NativeOps, open_device

        ops = NativeOps(open_device(threads), precision)
        if has_8_bit_cache:
            ops.kv_type = np.int8
        return opaque(ops)
    try:
        from foveal.backends.torch import TorchOps
    except ModuleNotFoundError as error:
        raise InputError(needs_extra("backend='torch'", "torch")) from error
    return opaque(TorchOps(precision))
