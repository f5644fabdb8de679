"""A server's models in memory: loaded when a request names one, and unloaded when it is idle."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

from foveal.errors import EngineError, FovealError, OverloadedError
from foveal.protocols.errors import APIError
from foveal.protocols.responses.store import ResponseStore
from foveal.protocols.served import ServedModel
from foveal.server.catalog import Catalog, Entry
from foveal.server.options import ServerOptions
from foveal.server.transport import NOT_READING
from foveal.serving.client import EngineClient
from foveal.serving.metrics import Metrics
from foveal.serving.usage import USAGE, Usage
from foveal.utils import system
from foveal.worker.memory import DEFAULT_SHARE_OF_GPU

logger = logging.getLogger("foveal")

T = TypeVar("T")

QUEUED_SEQUENCES = 1024
QUEUED_TEXTS = 16384  # OpenAI's clients send up to 2,048 in a request.
MOST_WAITING = 1024  # Requests whose model is not loaded yet.
TICK_SECONDS = 0.5
RETRY_SECONDS = 3  # A failed load may have unloaded others, so its error serves for this long.
UNREAD_SECONDS = 30  # For so long, a client that reads nothing can keep another model waiting.


@dataclass(eq=False)
class Load:
    """One stay of a model in memory, from the request that asks for it to its unloading."""

    keep_alive: float
    served: ServedModel = field(init=False)
    life: "asyncio.Task[None] | None" = None  # The event loop refers to it only weakly.
    is_ready: bool = False
    failure: str = ""  # Why it could not be loaded.
    gpu_share: float = 0
    holders: list["asyncio.Task[Any]"] = field(default_factory=list)  # Waiting ones too.
    last_used: float = field(default_factory=time.monotonic)
    # It takes new requests for as long as it took to load, even if another model waits.
    turn_end: float = 0
    is_draining: bool = False  # New requests wait, since another model wants its memory.
    ending: str = ""  # Why it is unloaded once its holders have left.

    @property
    def is_open(self) -> bool:
        return not (self.ending or self.is_draining)

    @property
    def expires_at(self) -> float:
        idle = 0 if self.holders else time.monotonic() - self.last_used
        return time.time() + self.keep_alive - idle

    @property
    def memory_bytes(self) -> int:
        return self.served.client.planned_bytes


class Models:
    """Only the event loop calls the coroutines. Models load one at a time, in the order asked."""

    def __init__(self, catalog: Catalog, flags: ServerOptions) -> None:
        self.catalog, self.metrics = catalog, Metrics()
        self.responses = ResponseStore(flags.max_stored_response_bytes)
        self._resident: EngineClient | None = None
        self._fault: str | None = None
        self._loads: dict[Entry, Load] = {}
        self._change = asyncio.Event()
        self._waiting = 0
        self._loading = asyncio.Lock()
        # Unlike the event loop's own threads, these cannot hold up its end.
        self._loader = ThreadPoolExecutor(1, "foveal-load")
        self._downloader = ThreadPoolExecutor(1, "foveal-download")
        self._jobs: set[Future[Any]] = set()

    def keep(self, entry: Entry, client: EngineClient) -> None:
        """Takes the only model, which stays for as long as the server does."""
        self._resident, self._loads[entry] = client, (load := Load(math.inf))
        load.served = self._served(entry, client)
        self._begin(entry, load)

    @asynccontextmanager
    async def hold(
        self, name: str | None, owner: str = "", keep_alive: float | None = None
    ) -> AsyncIterator[ServedModel]:
        """Loads the model if it must, and keeps it in memory until the block ends."""
        entry, usage = await self._entry(name), USAGE.get() or Usage()
        lora, task = entry.adapter(name), cast("asyncio.Task[Any]", asyncio.current_task())
        usage.model, load = lora.lora_name if lora else entry.name, self._loads.get(entry)
        if load and load.is_ready and load.is_open:
            load.holders.append(task)
        else:
            start = time.monotonic()
            load = await self._wait_for(entry, task)
            usage.load_seconds = time.monotonic() - start
        if keep_alive is not None and not self._resident:
            load.keep_alive = keep_alive
        try:
            yield load.served.for_request(owner, lora, usage.load_seconds)
        finally:
            self._release(load, task)

    async def find(self, name: str | None) -> Entry:
        return await asyncio.to_thread(self.catalog.find, name)

    async def entries(self) -> list[Entry]:
        return await asyncio.to_thread(self.catalog.runnable)

    async def unload(self, name: str | None) -> None:
        """Returns once the model is unloaded, or at once if other requests still hold it."""
        load = self._loads.get(entry := await self.find(name))
        if load and not (self._resident or load.failure):
            load.keep_alive = 0
            self._announce()
            await self._until(lambda: self._loads.get(entry) is not load or load.holders)

    def loaded(self) -> dict[Entry, Load]:
        return {entry: load for entry, load in self._loads.items() if load.is_ready}

    @property
    def sequences(self) -> int:
        """A request that waits for its model counts as one."""
        return self._waiting + sum(client.sequences for client in self._clients())

    @property
    def is_working(self) -> bool:
        return bool(self._jobs) or any(client.is_working for client in self._clients())

    @property
    def death(self) -> str | None:
        """Why only a new process can serve, if so. One of several models is just loaded again."""
        return self._resident.replicas.death if self._resident else self._fault

    def check_health(self) -> None:
        if self._resident:
            self._resident.check_health()
        elif self._fault:
            raise EngineError(self._fault)

    def stop(self) -> None:
        for client in self._clients():
            client.stop()

    def _clients(self) -> list[EngineClient]:
        return [load.served.client for load in self.loaded().values()]

    async def _entry(self, name: str | None) -> Entry:
        if (entry := self.catalog.known(name)) and entry in self._loads:
            return entry
        try:
            return await self.find(name)
        except APIError:
            if not (model := name and self.catalog.allowed(name)):
                raise
        try:
            return await self._run(self._downloader, partial(self.catalog.admit, model))
        except (FovealError, OSError) as error:
            raise APIError(str(error), "model", 404) from None

    async def _wait_for(self, entry: Entry, holder: "asyncio.Task[Any]") -> Load:
        """The holder joins before the model is ready, so that no other model can come between."""
        if self._waiting >= MOST_WAITING:
            raise OverloadedError(f"{self._waiting} requests are waiting for models to load")
        self._waiting += 1
        load = None
        try:
            await self._until(lambda: entry not in self._loads or self._loads[entry].is_open)
            (load := self._loads.get(entry) or self._start(entry)).holders.append(holder)
            await self._until(lambda: load.is_ready or load.failure)
            if load.failure:
                raise APIError(load.failure, status=500)
        except BaseException:
            if load:
                self._release(load, holder)
            raise
        finally:
            self._waiting -= 1
        return load

    def _release(self, load: Load, holder: "asyncio.Task[Any]") -> None:
        load.holders.remove(holder)
        load.last_used = time.monotonic()
        self._announce()

    def _start(self, entry: Entry) -> Load:
        load = self._loads[entry] = Load(entry.flags.idle_seconds)
        load.life = asyncio.create_task(self._live(entry, load), context=Context())
        return load

    async def _live(self, entry: Entry, load: Load) -> None:
        async with self._loading:
            if load.holders:  # They may all have left while other models loaded.
                await self._load(entry, load)
        if load.is_ready:
            await self._until(partial(self._is_over, entry, load))
            load.is_ready = False
            self.metrics.forget_engines(entry.name)
            await asyncio.to_thread(_unload, load)
            logger.info("unloaded %s: %s", entry.name, load.ending)
        elif load.failure:
            await asyncio.sleep(RETRY_SECONDS)
        del self._loads[entry]
        self._announce()

    async def _load(self, entry: Entry, load: Load) -> None:
        loop = asyncio.get_running_loop()

        def evict(among: Callable[[Load], object] = bool) -> bool:
            return asyncio.run_coroutine_threadsafe(self._evict(among), loop).result()

        def open_model() -> None:
            spec = entry.resolve(offline=True)
            if spec.options.device == "cuda":  # Each model takes its whole share at once.
                load.gpu_share = spec.options.gpu_memory_utilization or DEFAULT_SHARE_OF_GPU
                while self._gpu_share() + load.gpu_share > 1 and evict(lambda on: on.gpu_share):
                    pass
            load.served = self._served(entry, EngineClient(spec, evict))

        start = time.monotonic()
        try:
            await self._run(self._loader, open_model)
        except Exception as error:
            is_expected = isinstance(error, FovealError | EngineError | OSError)
            cause = str(error) if is_expected else repr(error)
            load.failure = f"the model {entry.name!r} cannot be loaded: {cause}"
            logger.error("%s", load.failure, exc_info=not is_expected)
        if load.failure:
            self._announce()
            await asyncio.to_thread(system.release_memory)
        else:
            self._begin(entry, load, time.monotonic() - start)

    def _served(self, entry: Entry, client: EngineClient) -> ServedModel:
        flags, usual = entry.flags, QUEUED_TEXTS if client.builder.pooling else QUEUED_SEQUENCES
        client.limit_queue(usual if (own := flags.max_num_queued_reqs) is None else own)
        for lora in flags.adapters:
            client.builder.adapters.find(lora)
        return ServedModel(client, flags, flags.enable_prompt_tokens_details, self.responses)

    def _begin(self, entry: Entry, load: Load, turn_seconds: float = 0) -> None:
        self.metrics.observe(load.served.client, entry.name)
        load.is_ready, load.last_used = True, time.monotonic()
        load.turn_end = load.last_used + turn_seconds
        self._announce()

    def _is_over(self, entry: Entry, load: Load) -> bool:
        if death := load.served.client.replicas.death:
            load.ending = death
            if load.gpu_share and entry.options.distributed_executor_backend == "uni":
                self._fault = death  # A GPU's fault lasts for as long as the process that met it.
        elif not load.holders and time.monotonic() - load.last_used >= load.keep_alive:
            load.ending = load.ending or "it was idle"
        return bool(load.ending and not load.holders)

    def _gpu_share(self) -> float:
        return sum(load.gpu_share for load in [*self._loads.values()] if load.turn_end)

    async def _evict(self, among: Callable[[Load], object]) -> bool:
        """Unloads the idle model that was used longest ago. If all are busy, the one that came
        first takes no new requests, until it or another is idle."""
        if not (others := [on for on in self._loads.values() if on.turn_end and among(on)]):
            return False
        first, worked = min(others, key=lambda load: load.turn_end), time.monotonic()
        while not (idle := [load for load in others if not load.holders]):
            first.is_draining = (now := time.monotonic()) > first.turn_end
            if first.served.client.is_working:
                worked = now
            for holder in first.holders if now - worked > UNREAD_SECONDS else ():
                holder.cancel(NOT_READING)
            await self._next_change()
        chosen = min(idle, key=lambda load: (not load.ending, load.last_used))
        first.is_draining, chosen.ending = False, chosen.ending or "another model needed its memory"
        self._announce()
        await self._until(lambda: chosen not in self._loads.values())
        return True

    async def _run(self, thread: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        self._jobs.add(job := thread.submit(work))
        job.add_done_callback(self._jobs.discard)
        return await asyncio.wrap_future(job)

    def _announce(self) -> None:
        self._change.set()
        self._change.clear()

    async def _next_change(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(TICK_SECONDS):
                await self._change.wait()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._next_change()


def _unload(load: Load) -> None:
    load.served.client.close()
    del load.served
    system.release_memory()
