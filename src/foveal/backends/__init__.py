"""The Ops protocol and its implementations."""

from foveal.backends.ops import Ops, Precision, opaque
from foveal.errors import InputError
from foveal.utils.extras import needs_extra


def open_backend(name: str, precision: Precision, threads: int) -> Ops:
    if name != "torch":
        from foveal.backends.native import NativeOps, open_device

        return opaque(NativeOps(open_device(threads), precision))
    try:
        from foveal.backends.torch import TorchOps
    except ModuleNotFoundError as error:
        raise InputError(needs_extra("backend='torch'", "torch")) from error
    return opaque(TorchOps(precision))
