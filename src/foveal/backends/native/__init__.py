"""Our C++ kernels over NumPy arrays."""

import os
from typing import cast

from foveal.backends.native import _kernels
from foveal.backends.native.ops import NativeOps
from foveal.backends.native.timing import TimedDevice
from foveal.utils import checks

__all__ = ["NativeOps", "chosen_isa", "open_device"]


def chosen_isa() -> str:
    """This processor's default instruction set, unless FOVEAL_ISA names another."""
    supported = _kernels.supported_isas()
    isa = os.environ.get("FOVEAL_ISA") or supported[0]
    checks.one_of("on this processor, FOVEAL_ISA", isa, supported)
    return isa


def open_device(threads: int) -> _kernels.Device:
    device = _kernels.Device(chosen_isa(), threads)
    is_timed = os.environ.get("FOVEAL_PROFILE", "0") not in ("", "0")
    return cast(_kernels.Device, TimedDevice(device)) if is_timed else device
