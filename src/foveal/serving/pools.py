"""Each kind of preparation has threads of its own, so that no quick one waits behind slow ones.

The pool is chosen by a quick look at a request that has not been checked.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

from foveal.media.urls import is_remote
from foveal.prompts.messages import part_type
from foveal.prompts.modalities import IMAGE, MODALITIES, modality_of_part
from foveal.utils import system

T = TypeVar("T")
Pool: TypeAlias = str  # One of TEXT_POOLS, URLS, or a modality's pool.

# A thread starts when it is first needed. Tokenizing takes over 100 bytes for each character.
TEXT_POOLS = {"text": 4, "lists": 4, "long-text": 2, "constraints": 32}
URLS, URL_THREADS, MEDIA_THREADS = "urls", 128, 32
LONG_TEXT = 1 << 18  # Characters or tokens.
LONG_LIST = 64  # Prompts.


class Pools:
    """Priorities below, at and above 0 have separate threads, so that a backlog can be passed."""

    def __init__(self) -> None:
        self._executors: dict[tuple[Pool, int], ThreadPoolExecutor] = {}
        self._unfinished: set[Future[Any]] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

    def submit(self, pool: Pool, work: Callable[[], T], priority: int = 0) -> Future[T]:
        if (key := (pool, min(max(priority, -1), 1))) not in self._executors:
            if pool not in ("text", "lists", "constraints"):
                system.return_large_blocks()
            threads = TEXT_POOLS.get(pool, URL_THREADS if pool == URLS else MEDIA_THREADS)
            self._executors[key] = ThreadPoolExecutor(threads, f"foveal-{pool}")
        try:
            future = self._executors[key].submit(work)
        except RuntimeError:  # Pools close with the main thread, which other threads may outlive.
            future = Future()
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def close(self) -> None:
        for executor in self._executors.values():
            executor.shutdown(wait=False)


def pool_of_text(length: int) -> Pool:
    return "long-text" if length > LONG_TEXT else "text"


def pool_of_prompt(prompt: object) -> Pool:
    if not isinstance(prompt, Mapping):
        return pool_of_text(_length(prompt))
    names = media if isinstance(media := prompt.get("multi_modal_data"), Mapping) else ()
    pools = {MODALITIES[name].pool for name in names if name in MODALITIES}
    return _slowest(pools, _length(prompt.get("prompt")))


def pool_of_chat(messages: object) -> Pool:
    pools, length = set(), 0
    for message in _entries(messages):
        length += _length(message.get("content"))
        for image in images if isinstance(images := message.get("images"), list) else ():
            pools.add(URLS if _is_remote(image) else IMAGE.pool)
        for part in _entries(message.get("content")):
            length += _length(part.get("text"))
            if modality := modality_of_part(part_type(part)):
                pools.add(URLS if any(map(_is_remote, part.values())) else modality.pool)
    return _slowest(pools, length)


def _slowest(pools: set[Pool], length: int) -> Pool:
    order = [URLS, *(each.pool for each in reversed(MODALITIES.values()))]
    return next((pool for pool in order if pool in pools), pool_of_text(length))


def _entries(value: object) -> list[Mapping[str, Any]]:
    listed = value if isinstance(value, Sequence) and not isinstance(value, str) else ()
    return [entry for entry in listed if isinstance(entry, Mapping)]


def _length(text: object) -> int:
    return len(text) if isinstance(text, str) else 0


def _is_remote(value: object) -> bool:
    url = value.get("url") if isinstance(value, Mapping) else value
    return isinstance(url, str) and is_remote(url)
