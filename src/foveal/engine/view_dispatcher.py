"""Decides which view each tower works on next. The ranks keep the embeddings."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from foveal.errors import EngineError
from foveal.media.views import EncoderInput
from foveal.models.processor import Item
from foveal.parallel.executor import Executor
from foveal.worker.embeddings import Encoded
from foveal.worker.tower import PASSING_RATIO, ViewTask
from foveal.worker.worker import Worker


class ItemFailure(Exception):
    """Its cause is what went wrong while this item was being encoded."""

    def __init__(self, key: str) -> None:
        self.key = key


class Pending(NamedTuple):
    key: str
    item: Item
    priority: int
    adapter: int = 0


class _Progress:
    """Of identical views, such as a page's blank tiles, only the first is encoded."""

    def __init__(self, views: Sequence[EncoderInput], adapter: int) -> None:
        self.views, self.twins, self.adapter = views, _twins(views), adapter
        # The largest is last and goes first, which balances the towers' shares.
        self.unassigned = sorted(set(self.twins), key=lambda n: (views[n].cost, -n))
        self.cost_left = sum(views[n].cost for n in self.unassigned)
        self.rows: dict[int, int] = {}  # The embeddings of each view that is done.

    def count(self, view: int, rows: int) -> None:
        self.rows[view] = rows
        self.cost_left -= self.views[view].cost


class ViewDispatcher:
    """Each rank is a tower in `data` mode. Otherwise all the ranks together are one.

    Items go by priority, and then by arrival. One that is far smaller than the first in line shares
    the time equally with it, so that a huge photo neither holds others up nor starves.
    """

    def __init__(self, executor: Executor, towers: int, pauses_views: bool) -> None:
        self._executor, self._pauses_views = executor, pauses_views
        self._begun: list[dict[str, ViewTask]] = [{} for _ in range(towers)]  # By the item's key.
        self._started: dict[str, _Progress] = {}
        self._is_ready = True
        self._lead = 0.0  # The FLOPs that smaller items have had beyond the first in line.
        self.sizes: dict[str, int] = {}  # The embeddings of each item that is done.

    def advance(self, pending: Sequence[Pending], flops: float) -> float:
        """Has each tower work for this many FLOPs, and returns that or more."""
        for key, item, _, adapter in pending:
            if item.embeddings is not None:
                self._finish(key, len(item.embeddings), Worker.put_embeddings, item.embeddings)
            elif key not in self._started and key not in self.sizes:
                self._started[key] = _Progress(item.views, adapter)
        spent = 0.0
        while (left := self._unfinished(pending)) and spent < flops:
            if not (tasks := self._assign(self._ranked(left))):
                break
            arguments = {
                r: (task, flops - spent) for t, task in tasks.items() for r in self._ranks(t)
            }
            advances = self._executor.call(Worker.advance_view, arguments)[: len(tasks)]
            outcomes = [*zip(tasks.items(), advances, strict=True)]
            cost = max(advance.flops for advance in advances)
            is_first = any(task.key == left[0].key for task in tasks.values())
            spent, self._lead = spent + cost, max(0, self._lead + (-cost if is_first else cost))
            for (tower, task), advance in outcomes:
                if advance.rows is not None:
                    self._started[task.key].count(task.view, advance.rows)
                    del self._begun[tower][task.key]
            for (_, task), advance in outcomes:
                if advance.error:
                    raise ItemFailure(task.key) from advance.error
        return max(spent, flops)

    def drop(self, keys: Collection[str]) -> None:
        for key in keys:
            self._started.pop(key, None)
            self.sizes.pop(key, None)
            for begun in self._begun:
                begun.pop(key, None)
        if keys:
            with contextlib.suppress(EngineError):  # Ranks that have stopped hold nothing.
                self._executor.call_all(Worker.drop_items, keys)

    def clear(self) -> None:
        self.drop([*self._started, *self.sizes])

    def _ranks(self, tower: int) -> range:
        return range(tower, self._executor.size, len(self._begun))

    def _ranked(self, pending: Sequence[Pending]) -> list[str]:
        """The keys, with a small item in front if it is its turn."""
        most = self._started[pending[0].key].cost_left / PASSING_RATIO
        peers = [each.key for each in pending if each.priority == pending[0].priority]
        small = [key for key in peers if self._started[key].cost_left <= most]
        return [*(() if self._lead else small), *(each.key for each in pending)]

    def _assign(self, keys: Sequence[str]) -> dict[int, ViewTask]:
        """Gives each tower the first item that it can work on. Empty if one is not ready yet."""
        tasks: dict[int, ViewTask] = {}
        beginnings: dict[int, tuple[ViewTask, EncoderInput]] = {}
        for tower, begun in enumerate(self._begun):
            if key := next((key for key in keys if key in begun or self._fits(key, begun)), None):
                if key not in begun:
                    progress = self._started[key]
                    begun[key] = ViewTask(key, progress.unassigned.pop(), progress.adapter)
                    arguments = begun[key], progress.views[begun[key].view]
                    beginnings |= dict.fromkeys(self._ranks(tower), arguments)
                tasks[tower] = begun[key]
        if beginnings:
            self._is_ready = False
            self._executor.call(Worker.begin_view, beginnings)
        self._is_ready = self._is_ready or all(self._executor.call_all(Worker.are_views_ready))
        return tasks if self._is_ready else {}

    def _fits(self, key: str, begun: dict[str, ViewTask]) -> bool:
        """A paused view keeps its memory, so only a far smaller one may begin beside it."""
        progress = self._started[key]
        if not progress.unassigned or (begun and not self._pauses_views):
            return False
        cost = PASSING_RATIO * progress.views[progress.unassigned[-1]].cost
        return all(cost <= self._started[k].views[n].cost for k, n, _ in begun.values())

    def _unfinished(self, pending: Sequence[Pending]) -> list[Pending]:
        """Puts together each item whose views are all done, and returns the others."""
        for key, progress in [*self._started.items()]:
            if not progress.cost_left:
                views = [Encoded(twin, progress.rows[twin]) for twin in progress.twins]
                del self._started[key]
                self._finish(key, sum(view.rows for view in views), Worker.gather_views, views)
        return [each for each in pending if each.key in self._started]

    def _finish(self, key: str, size: int, method: Callable[..., None], source: object) -> None:
        self.sizes[key] = size  # Even if the call fails, some rank may have something to drop.
        try:
            self._executor.call_all(method, key, source)
        except Exception as error:
            if self._executor.failure:
                raise
            raise ItemFailure(key) from error


def _twins(views: Sequence[EncoderInput]) -> list[int]:
    """For each view, the number of the first that is identical to it."""
    alike: dict[object, list[int]] = {}
    twins = []
    for number, view in enumerate(views):
        earlier = alike.setdefault(view.digest, [])
        twins.append(
            next((n for n in earlier if np.array_equal(views[n].values, view.values)), number)
        )
        if twins[-1] == number:
            earlier.append(number)
    return twins
