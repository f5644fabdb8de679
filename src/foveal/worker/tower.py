"""Runs a tower over one view at a time, a budget of FLOPs at a time."""

import math
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from foveal.backends.ops import Deferred, DeviceBuffer, Ops, Tensor
from foveal.media.views import View

# Cutting a larger view into patches would hold up the streams, so another thread does it.
MAX_PIXELS_AT_ONCE = 1 << 21
WAIT_SECONDS = 0.02


class Outline(NamedTuple):
    """A view without its pixels, which is cheap to send to a rank."""

    empty: View
    shape: tuple[int, ...]

    @classmethod
    def of(cls, view: View) -> "Outline":
        return cls(replace(view, pixels=np.empty(0, np.uint8)), view.pixels.shape)

    def blank(self) -> View:
        return replace(self.empty, pixels=np.broadcast_to(np.uint8(0), self.shape))


class Advance(NamedTuple):
    flops: float = 0
    embeddings: DeviceBuffer | None = None  # Once the view is finished.


class Tower:
    def __init__(self, ops: Ops, encode: Callable[[Ops, View], Tensor]) -> None:
        self._ops = ops
        self._encode = encode
        self._aside = futures.ThreadPoolExecutor(1, "foveal-patches")
        self._view: View | None = None
        self._coming: futures.Future[Deferred] | None = None
        self._job: Deferred | None = None

    def memory_bytes(self, outline: Outline) -> int:
        """What encoding such a view takes, found without running it."""
        return self._record(outline.blank()).memory_bytes

    def rehearse(self, outline: Outline) -> None:
        self._record(outline.blank()).advance(math.inf)

    def begin(self, view: View | None) -> None:
        """Gives up any view that it was working on."""
        self._view, self._coming, self._job = view, None, None
        if view and view.pixels.size > 3 * MAX_PIXELS_AT_ONCE:
            self._coming = self._aside.submit(self._record, view)

    def is_ready(self) -> bool:
        """Whether `advance` would start at once."""
        return not self._coming or bool(futures.wait([self._coming], WAIT_SECONDS).done)

    def advance(self, flops: float) -> Advance:
        if self._view is None:
            return Advance()
        job = self._job or (self._coming.result() if self._coming else self._record(self._view))
        self._job, spent = job, job.advance(flops)
        if not job.finished:
            return Advance(spent)
        self.begin(None)
        return Advance(spent, job.result())

    def advance_for(self, seconds: float, piece_flops: float) -> Advance:
        deadline, spent = time.monotonic() + seconds, 0.0
        while True:
            advance = self.advance(piece_flops)
            spent += advance.flops
            if self._view is None or time.monotonic() > deadline:
                return advance._replace(flops=spent)

    def _record(self, view: View) -> Deferred:
        return self._ops.defer(lambda ops: self._encode(ops, view))
