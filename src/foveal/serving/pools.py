"""Each kind of preparation has threads of its own, so that no quick one waits behind slow ones.

The pool is chosen by a quick look at a request that has not been checked.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, TypeAlias, TypeVar

from foveal.media.urls import is_remote
from foveal.prompts.messages import PARTS, part_type
from foveal.utils import system

T = TypeVar("T")
Pool: TypeAlias = Literal["text", "lists", "long-text", "constraints", "images", "videos", "urls"]

# A thread starts when it is first needed. Tokenizing takes over 100 bytes for each character.
POOL_THREADS: dict[Pool, int] = {
    "text": 4,
    "lists": 4,
    "long-text": 2,
    "constraints": 32,
    "images": 32,
    "videos": 32,
    "urls": 128,
}
MEDIA_POOLS: tuple[Pool, ...] = ("urls", "videos", "images")  # The slowest first.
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
            self._executors[key] = ThreadPoolExecutor(POOL_THREADS[pool], f"foveal-{pool}")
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


def pool_of_text(length: int) -> Pool:
    return "long-text" if length > LONG_TEXT else "text"


def pool_of_prompt(prompt: object) -> Pool:
    if not isinstance(prompt, Mapping):
        return pool_of_text(_length(prompt))
    if isinstance(media := prompt.get("multi_modal_data"), Mapping) and media:
        return "videos" if "video" in media else "images"
    return pool_of_text(_length(prompt.get("prompt")))


def pool_of_chat(messages: object) -> Pool:
    pools, length = set(), 0
    for message in _entries(messages):
        length += _length(message.get("content"))
        for image in images if isinstance(images := message.get("images"), list) else ():
            pools.add("urls" if _is_remote(image) else "images")
        for part in _entries(message.get("content")):
            modality = PARTS.get(str(part_type(part)))
            length += _length(part.get("text"))
            if modality != "text":
                near = "videos" if modality == "video" else "images"
                pools.add("urls" if any(map(_is_remote, part.values())) else near)
    return next((pool for pool in MEDIA_POOLS if pool in pools), pool_of_text(length))


def _entries(value: object) -> list[Mapping[str, Any]]:
    listed = value if isinstance(value, Sequence) and not isinstance(value, str) else ()
    return [entry for entry in listed if isinstance(entry, Mapping)]


def _length(text: object) -> int:
    return len(text) if isinstance(text, str) else 0


def _is_remote(value: object) -> bool:
    url = value.get("url") if isinstance(value, Mapping) else value
    return isinstance(url, str) and is_remote(url)
