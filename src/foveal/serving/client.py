"""An engine behind coroutines. Nothing slow runs on an event loop, or on the engine's thread."""

import asyncio
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from foveal.engine.engine import open_engines
from foveal.errors import EngineError, InputError, OverloadedError
from foveal.options import EngineOptions
from foveal.outputs import RequestOutput
from foveal.prompts.multimodal.items import MAX_HELD_BYTES
from foveal.prompts.processor import Prompt
from foveal.requests.request import Request
from foveal.sampling_params import SamplingParams
from foveal.serving.loop import News, Reader
from foveal.serving.pools import MEDIA_POOLS, POOL_THREADS, Pool
from foveal.serving.replicas import Replicas
from foveal.utils import checks, host

T = TypeVar("T")


@dataclass(eq=False)
class Submission:
    """A request, from before its prompt is prepared until its last output."""

    id: str
    prepare: Callable[[], Prompt]
    params: SamplingParams
    priority: int = 0
    pool: Pool = "text"
    media_bytes: int = 0
    is_aborted: bool = False

    def __post_init__(self) -> None:
        if self.pool == "text" and self.params.structured_outputs is not None:
            self.pool = "constraints"


class EngineClient:
    def __init__(self, options: EngineOptions, max_queued: int | None = None) -> None:
        host.return_large_blocks()
        self.model = options.model
        self.engines = open_engines(options)
        self.builder = self.engines[0].builder
        self.sequences = 0  # Of all submissions: preparing, waiting or running.
        self.max_running = sum(engine.max_running for engine in self.engines)
        self._capacity = None if max_queued is None else self.max_running + max_queued
        self._tickets: dict[str, Submission] = {}
        self._media_bytes = 0
        self._aside: set[Future[Any]] = set()
        self._changed = (
            threading.Condition()
        )  # Guards the three above, and the submissions' fields.
        self._pools = {
            pool: ThreadPoolExecutor(threads, f"foveal-{pool}")
            for pool, threads in POOL_THREADS.items()
        }
        self.replicas = Replicas(self.engines)
        # At exit too: a thread that is killed inside a kernel would abort the process.
        self.stop = weakref.finalize(self, self.replicas.stop)

    @property
    def is_working(self) -> bool:
        """Whether any request is being prepared or answered, and not only waiting to be read."""
        return bool(self._aside) or any(loop.sequences for loop in self.replicas.loops)

    def check_health(self) -> None:
        self.replicas.check_health()

    async def aside(self, pool: Pool, work: Callable[[], T]) -> T:
        future = self._pools[pool].submit(work)
        self._aside.add(future)
        future.add_done_callback(self._aside.discard)
        return await asyncio.wrap_future(future)

    def reset_prefix_cache(self) -> None:
        self.check_health()
        self.replicas.reset_prefix_cache()

    def abort(self, request_id: str) -> None:
        with self._changed:
            if submission := self._tickets.get(request_id):
                submission.is_aborted = True
                self.replicas.abort(request_id)

    @asynccontextmanager
    async def start(
        self, submissions: Sequence[Submission]
    ) -> AsyncIterator[AsyncIterator[RequestOutput]]:
        """Raises if any is invalid, before any runs. Leaving the block frees whatever is left."""
        arrival, news = time.time(), asyncio.Queue[News]()
        reader = Reader(asyncio.get_running_loop(), news)
        self._admit(submissions)
        try:
            requests = [
                await self.aside(submission.pool, partial(self._prepare, submission, arrival))
                for submission in submissions
            ]
            for submission, request in zip(submissions, requests, strict=True):
                self.replicas.submit(request, reader)
                if submission.is_aborted:
                    self.replicas.abort(submission.id)
            yield _outputs(news, len(submissions))
        finally:
            self._release(submissions)

    def _admit(self, submissions: Sequence[Submission]) -> None:
        self.check_health()
        sequences = sum(submission.params.n for submission in submissions)
        with self._changed:
            for submission in submissions:
                if submission.id in self._tickets:
                    raise InputError(f"a request with the id {submission.id!r} is running already")
            if self._capacity and sequences > self._capacity:
                with checks.about("n"):
                    raise InputError(
                        f"n times the prompts is {sequences}, and the queue holds {self._capacity}"
                    )
            if self._capacity and self.sequences + sequences > self._capacity:
                raise OverloadedError(f"the queue is full, with {self.sequences} sequences")
            self._tickets |= {submission.id: submission for submission in submissions}
            self.sequences += sequences

    def _prepare(self, submission: Submission, arrival: float) -> Request:
        def is_live() -> bool:
            return self._tickets.get(submission.id) is submission

        with self._changed:
            # A long queue waits as files, which are far smaller than their pixels.
            while (
                submission.pool in MEDIA_POOLS and self._media_bytes > MAX_HELD_BYTES and is_live()
            ):
                self._changed.wait()
            if not is_live():
                raise EngineError("the request has been withdrawn")
        prompt = submission.prepare()
        with self._changed:
            submission.media_bytes = prompt.media_bytes if is_live() else 0
            self._media_bytes += submission.media_bytes
        return self.builder.request(
            submission.id, prompt, submission.params, submission.priority, arrival
        )

    def _release(self, submissions: Sequence[Submission]) -> None:
        with self._changed:
            for submission in submissions:
                self.replicas.abort(submission.id)
                del self._tickets[submission.id]
                self.sequences -= submission.params.n
                self._media_bytes -= submission.media_bytes
            self._changed.notify_all()


async def _outputs(news: asyncio.Queue[News], unfinished: int) -> AsyncIterator[RequestOutput]:
    while unfinished:
        if not news.empty():  # A backlog must not keep the other streams off the event loop.
            await asyncio.sleep(0)
        output = await news.get()
        if isinstance(output, EngineError):
            raise output
        unfinished -= output.finished
        yield output
