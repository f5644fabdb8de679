"""Jobs in which a function answers each item, as for the pages of documents."""

import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from foveal.batch.answers import HEALTH_SECONDS, failure_of
from foveal.batch.digests import digest
from foveal.batch.items import BatchItem
from foveal.batch.order import in_order
from foveal.batch.output import Output, Row
from foveal.errors import InputError
from foveal.serving.client import EngineClient
from foveal.serving.tasks import MOST_THREADS, Tasks


@dataclass(frozen=True)
class Plan:
    # It runs on a thread of its own, and gives the row's fields. An exception makes an error row.
    answer: Callable[[BatchItem, Tasks], Row]
    # It turns a file's item into its parts. A file that has none is passed over.
    split: Callable[[BatchItem], Iterable[BatchItem]] | None = None
    # It is called on the job's thread, in order, just before each item starts.
    begin: Callable[[BatchItem], object] = lambda _: None
    most_at_once: int | None = None  # By default, a few more than the engine can run.
    settings: Mapping[str, Any] = field(default_factory=dict)  # These must not change in a job.
    migrate: Callable[[Output], object] = lambda _: None  # It converts an earlier release's rows.
    # The rows that this chooses are made again, and the job's settings do not bind the run.
    redoes: Callable[[Row], bool] | None = None


class Follower:
    """Runs a plan. It starts with one item, so that the first rows come soon, and then widens."""

    def __init__(self, client: EngineClient, plan: Plan) -> None:
        self._client, self._plan = client, plan
        self._running: dict[Future[Row], BatchItem] = {}
        self._ended = queue.SimpleQueue[Future[Row]]()
        self._window = 1
        self._widest = min(plan.most_at_once or client.max_running + 2, MOST_THREADS)

    def rows(self, groups: Iterable[list[BatchItem]]) -> Generator[Row, None, None]:
        """Yields each row as it finishes. Raises only if the engine has stopped."""
        with closing(Tasks(self._client)) as tasks:
            for item in in_order(groups):
                if item:
                    yield from self._start(item, tasks)
                while self._ended.qsize() or len(self._running) >= min(self._window, self._widest):
                    yield from self._take()
            while self._running:
                yield from self._take()

    def _start(self, item: BatchItem, tasks: Tasks) -> Iterator[Row]:
        """Yields a row only if the item is bad."""
        item.digest  # noqa: B018  (cached now, so that a later change to a file is noticed)
        try:
            if item.problem:
                raise InputError(item.problem)
            self._plan.begin(item)
        except Exception as error:
            yield self._error_row(item, error)
        else:
            future = tasks.submit(partial(self._plan.answer, item, tasks))
            self._running[future] = item
            future.add_done_callback(self._ended.put)

    def _take(self) -> Iterator[Row]:
        try:
            future = self._ended.get(timeout=HEALTH_SECONDS)
        except queue.Empty:
            self._client.check_health()  # A stalled engine finishes nothing.
            self._window += not self._client.sequences  # It is idle while those items are read.
            return
        item = self._running.pop(future)
        item.preparation = None
        self._window += 2
        try:
            fields = future.result()
        except Exception as error:
            yield self._error_row(item, error)
        else:
            yield item.row(fields | {"answer_digest": digest(fields)})

    def _error_row(self, item: BatchItem, error: Exception) -> Row:
        return item.row({"error": failure_of(item, error, self._client)})
