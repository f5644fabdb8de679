"""Where the time goes, op by op, if FOVEAL_PROFILE is set."""

import atexit
import functools
import sys
from collections import defaultdict
from typing import Any

import numpy as np

from foveal.backends.native import _kernels

ROW_CLASSES = ("1", "2 to 16", "more")  # As in csrc/runtime/profile.h.
LEAST_SHARE = 0.002


class TimedDevice:
    """Stands for a device. Ops of one kind and one shape share a profile."""

    def __init__(self, device: _kernels.Device) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._device, name)
        return functools.partial(self._bind, name, member) if callable(member) else member

    def _bind(self, name: str, method: Any, *arguments: Any) -> Any:
        op = method(*arguments)
        if not isinstance(op, _kernels.Op):
            return op
        tensors = [x for x in arguments if isinstance(x, np.ndarray) and x.dtype == np.float32]
        widths = tensors[0].shape[-1], tensors[-1].shape[-1]
        return self._device.timed(op, profiles()["{} {} to {}".format(name, *widths)])


@functools.cache
def profiles() -> dict[str, _kernels.OpProfile]:
    atexit.register(lambda: print(report(), file=sys.stderr))
    return defaultdict(_kernels.OpProfile)


def report() -> str:
    counts = [
        (seconds, name, rows, calls, flops, tasks)
        for name, profile in profiles().items()
        for rows, (calls, seconds, flops, tasks) in zip(ROW_CLASSES, profile.counts, strict=True)
    ]
    total = sum(seconds for seconds, *_ in counts)
    lines = ["| Op | Rows | Calls | Share | µs a call | GFLOP/s | Tasks a call |", "|---" * 7 + "|"]
    for seconds, name, rows, calls, flops, tasks in sorted(counts, reverse=True):
        if seconds > LEAST_SHARE * total:
            multiplies = flops and ("linear" in name or "attend" in name)
            rate = f"{flops / seconds / 1e9:.0f}" if multiplies else ""
            lines.append(
                f"| {name} | {rows} | {calls} | {seconds / total:.1%} "
                f"| {seconds / calls * 1e6:.1f} | {rate} | {tasks / calls:.0f} |"
            )
    return "\n".join([*lines, f"\n{total:.3f} s in ops"])
