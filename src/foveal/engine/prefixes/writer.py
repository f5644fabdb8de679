"""The thread that writes prefixes, so that no step waits for the disk.

Only the engine's thread may read the caches. So the writer asks it for copies, a few at a time,
and holds no block: one that is evicted before its turn is not written.
"""

import queue
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from foveal.engine.prefixes.folder import PrefixFolder
from foveal.utils.notices import warn_once

COPIED_BYTES = 8 << 20  # In one step. This takes about a millisecond.
MOST_WAITING = 1024  # Prefixes. A disk that is further behind gets no more.
AGE_STEP_NS = 1000


class Entry(NamedTuple):
    """A KV block or a recurrent state."""

    name: str  # Of its file.
    is_state: bool
    content: Hashable  # As its pool knows it.
    size: int


class Writer:
    def __init__(self, folder: PrefixFolder) -> None:
        self._folder = folder
        self._given = self._done = 0  # Each thread counts one of these.
        self._prefixes: queue.SimpleQueue[Sequence[Entry] | None] = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue[Sequence[Entry]] = queue.SimpleQueue()
        self._copies: queue.SimpleQueue[list[bytes | None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="foveal-prefixes", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return self._done < self._given

    def add(self, prefix: Sequence[Entry]) -> None:
        if self._given - self._done < MOST_WAITING:
            self._given += 1
            self._prefixes.put(prefix)

    def serve(self, copy: Callable[[Entry], bytes | None], timeout: float) -> bool:
        """Gives the thread what it asks for within the timeout. Returns whether it has asked."""
        with suppress(queue.Empty):
            entries, copies = self._wanted.get(timeout=timeout), list[bytes | None]()
            try:
                copies += map(copy, entries)
            finally:
                self._copies.put(copies)
            return True
        return False

    def stop(self) -> None:
        self._prefixes.put(None)
        self._copies.put(None)

    def _run(self) -> None:
        while (prefix := self._prefixes.get()) is not None:
            try:
                self._write(prefix)
            except OSError as error:
                warn_once(
                    "a prefix could not be kept in prefix_cache_dir: %s",
                    error.strerror or str(error),
                )
            except _Stopped:
                return
            self._done += 1

    def _write(self, prefix: Sequence[Entry]) -> None:
        """Later entries count as older, so that a prefix is evicted from its end."""
        now = time.time_ns()
        times = {entry: now - place * AGE_STEP_NS for place, entry in enumerate(prefix)}
        missing = [entry for entry in prefix if not self._folder.touch(entry.name, times[entry])]
        count = max(1, COPIED_BYTES // prefix[0].size)
        for start in range(0, len(missing), count):
            self._wanted.put(entries := missing[start : start + count])
            if (copies := self._copies.get()) is None:
                raise _Stopped
            for entry, data in zip(entries, copies, strict=False):
                if data:
                    self._folder.write(entry.name, data, times[entry])


class _Stopped(Exception):
    pass
