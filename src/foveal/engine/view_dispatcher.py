"""Shares the views of waiting images among the towers. The ranks keep the embeddings."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from foveal.errors import EngineError
from foveal.media.views import View
from foveal.models.processor import Item
from foveal.parallel.executor import Executor
from foveal.worker.embeddings import Encoded
from foveal.worker.worker import ViewTask, Worker

SAMPLED_BYTES = 509  # Of a view, to rule out most twins without reading it whole.


class ItemFailure(Exception):
    """Its cause is what went wrong while this item was being encoded."""

    def __init__(self, key: str) -> None:
        self.key = key


@dataclass
class _Progress:
    item: Item
    twins: list[int]  # For each view, the first that is identical to it. Only those are encoded.
    unassigned: list[int]  # The largest is last, and goes first.
    rows: dict[int, int] = field(default_factory=dict)  # Of the views that are done.


class ViewDispatcher:
    """A lane is a whole tower: one rank's in `data` mode, or else that of all the ranks together.

    A lane that is free takes the largest view left of the oldest item, which balances their costs.
    """

    def __init__(self, executor: Executor, lanes: int) -> None:
        self._executor = executor
        self._tasks: list[ViewTask | None] = [None] * lanes
        self._started: dict[str, _Progress] = {}
        self._is_ready = True
        self.sizes: dict[str, int] = {}  # The embeddings of each item that is done.

    def advance(self, items: Mapping[str, Item], flops: float) -> float:
        """Works on the items in order, for this many FLOPs in each lane. Returns that, or more."""
        for key, item in items.items():
            if item.embeddings is not None:
                self._finish(key, len(item.embeddings), Worker.put_embeddings, item.embeddings)
        spent = 0.0
        while spent < flops and self._assign(items):
            advances = self._executor.call_all(Worker.advance_view, flops - spent)
            for lane, (task, advance) in enumerate(zip(self._tasks, advances, strict=False)):
                if task and advance.error:
                    raise ItemFailure(task.key) from advance.error
                if task and advance.rows is not None:
                    self._tasks[lane] = None
                    self._count(task, advance.rows)
            spent += max(advance.flops for advance in advances)
        return max(spent, flops)

    def drop(self, keys: Collection[str]) -> None:
        if not keys:
            return
        for key in keys:
            self._started.pop(key, None)
            self.sizes.pop(key, None)
        lanes = [lane for lane, task in enumerate(self._tasks) if task and task.key in keys]
        with contextlib.suppress(EngineError):  # Ranks that have stopped hold nothing.
            self._begin(dict.fromkeys(lanes))
            self._executor.call_all(Worker.drop_embeddings, keys)

    def clear(self) -> None:
        self.drop([*self._started, *self.sizes])

    def _assign(self, items: Mapping[str, Item]) -> bool:
        """Gives the free lanes views. True if there is work that can start at once."""
        free = [lane for lane, task in enumerate(self._tasks) if task is None]
        tasks: dict[int, ViewTask | None] = {}
        for key, item in items.items():
            if free and key not in self.sizes:
                progress = self._started[key] = self._started.get(key) or _planned(item)
                while free and progress.unassigned:
                    tasks[free.pop(0)] = ViewTask(key, progress.unassigned.pop())
        if tasks:
            self._begin(tasks)
        if not any(self._tasks):
            return False
        self._is_ready = self._is_ready or all(self._executor.call_all(Worker.is_view_ready))
        return self._is_ready

    def _begin(self, tasks: Mapping[int, ViewTask | None]) -> None:
        arguments: dict[int, tuple[ViewTask | None, View | None]] = {}
        for lane, task in tasks.items():
            self._tasks[lane], self._is_ready = task, False
            view = self._started[task.key].item.views[task.view] if task else None
            arguments |= dict.fromkeys(
                range(lane, self._executor.size, len(self._tasks)), (task, view)
            )
        self._executor.call(Worker.begin_view, arguments)

    def _count(self, task: ViewTask, rows: int) -> None:
        progress = self._started[task.key]
        progress.rows[task.view] = rows
        if progress.rows.keys() >= set(progress.twins):
            views = [Encoded(twin, progress.rows[twin]) for twin in progress.twins]
            self._finish(task.key, sum(view.rows for view in views), Worker.gather_views, views)
            del self._started[task.key]

    def _finish(self, key: str, size: int, method: Callable[..., None], source: object) -> None:
        self.sizes[key] = size  # Even if it fails, some rank may have something to drop.
        try:
            self._executor.call_all(method, key, source)
        except Exception as error:
            if self._executor.failure:
                raise
            raise ItemFailure(key) from error


def _planned(item: Item) -> _Progress:
    alike: dict[object, list[int]] = {}
    twins = []
    for number, view in enumerate(item.views):
        earlier = alike.setdefault(_likeness(view), [])
        equal = (n for n in earlier if np.array_equal(item.views[n].pixels, view.pixels))
        twins.append(next(equal, number))
        if twins[-1] == number:
            earlier.append(number)
    return _Progress(item, twins, sorted(set(twins), key=lambda n: (item.views[n].pixels.size, -n)))


def _likeness(view: View) -> object:
    sample = view.pixels.flat[:: view.pixels.size // SAMPLED_BYTES + 1]
    return view.pixels.shape, repr(view.normalization), view.times, sample.tobytes()
