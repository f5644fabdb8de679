"""Runs the tower over images, a budget of FLOPs at a time, and holds the results."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from foveal.arrays import Floats
from foveal.backends.ops import Job, Ops, Tensor
from foveal.media.views import View
from foveal.models.processor import Item


@dataclass
class _Progress:
    done: list[Floats] = field(default_factory=list)  # One array per finished view.
    job: Job | None = None


class Encoder:
    def __init__(self, ops: Ops, encode: Callable[[Ops, View], Tensor]) -> None:
        self._ops = ops
        self._encode = encode
        self._started: dict[str, _Progress] = {}
        self.outputs: dict[str, Floats] = {}

    def memory_bytes(self, item: Item) -> int:
        """What encoding the item's largest view takes, found without running it."""
        return self._job(max(item.views, key=lambda view: view.pixels.size)).memory_bytes

    def advance(self, items: Iterable[tuple[str, Item]], flops: float) -> list[str]:
        """Works on the items in order, and returns the keys of those that it finished."""
        finished = []
        for key, item in items:
            if item.embeddings is not None:
                self.outputs[key] = item.embeddings
                finished.append(key)
            elif flops > 0:
                flops = self._advance_item(key, item, flops)
                if key in self.outputs:
                    finished.append(key)
        return finished

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._started.pop(key, None)
            self.outputs.pop(key, None)

    def clear(self) -> None:
        self._started.clear()
        self.outputs.clear()

    def _advance_item(self, key: str, item: Item, flops: float) -> float:
        progress = self._started.setdefault(key, _Progress())
        while flops > 0 and len(progress.done) < len(item.views):
            progress.job = progress.job or self._job(item.views[len(progress.done)])
            flops -= progress.job.advance(flops)
            if progress.job.finished:
                progress.done.append(progress.job.result())
                progress.job = None
        if len(progress.done) == len(item.views):
            self.outputs[key] = np.concatenate(self._started.pop(key).done)
        return flops

    def _job(self, view: View) -> Job:
        return self._ops.defer(lambda ops: self._encode(ops, view))
