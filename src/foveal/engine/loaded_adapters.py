"""Which adapters the ranks hold: those of the running requests, and the latest others."""

from collections.abc import Collection

from foveal.parallel.executor import Executor
from foveal.weights.adapter import Adapter
from foveal.worker.worker import Worker


class LoadedAdapters:
    def __init__(self, executor: Executor, most: int) -> None:
        self._executor, self._most = executor, most
        # An id outlives its adapter's stay, since a paused view goes on with it.
        self._ids: dict[str, int] = {}
        self._loaded: dict[str, None] = {}  # The one that was used last comes last.

    def id_of(self, adapter: Adapter | None) -> int:
        return self._ids[adapter.key] if adapter else 0

    def load(self, adapter: Adapter, in_use: Collection[str]) -> None:
        if adapter.key not in self._loaded:
            idle = [key for key in self._loaded if key not in in_use]
            for key in idle[: max(0, len(self._loaded) + 1 - self._most)]:
                del self._loaded[key]
                self._executor.call_all(Worker.set_adapter, self._ids[key], {})
            id_ = self._ids.setdefault(adapter.key, len(self._ids) + 1)
            self._executor.call_all(Worker.set_adapter, id_, adapter.read())
        self._loaded[adapter.key] = self._loaded.pop(adapter.key, None)
