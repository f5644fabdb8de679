"""The one loop, a thread that steps an engine, and the routing of requests among such loops."""

import atexit
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from foveal.engine.engine import Engine
from foveal.errors import EngineError, StepError
from foveal.requests.request import Request
from foveal.serving.inbox import Event, Failure, Inbox, deliver

logger = logging.getLogger("foveal")

TICK_SECONDS = 0.5
STALL_TICKS = 20
# A replica that has all of a prompt cached gets it, until it is this many sequences busier.
AFFINITY_SEQUENCES = 2


class EngineLoop:
    """Any thread may call these methods. None but `stop` waits for a step."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: str | None = None  # The reason, once the loop has stopped.
        self._is_stalled = False
        self._stopped = threading.Event()
        self._turns = 0  # This is odd during a step.
        self.sequences = 0  # This counts those of the requests that have not ended.
        self._orders: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._inboxes: dict[str, tuple[Inbox, int]] = {}  # With the request's count of sequences.
        self._lock = threading.Lock()  # Under it, no request is queued after a failure.
        self._thread = threading.Thread(target=self._run, name="foveal-engine", daemon=True)
        self._watcher = threading.Thread(target=self._watch, name="foveal-watch", daemon=True)
        self._thread.start()
        self._watcher.start()

    @property
    def death(self) -> str | None:
        """The reason why this replica will never work again, if there is one."""
        return self.failure or self.engine.executor.failure

    @property
    def trouble(self) -> str | None:
        """The reason to send this replica no request, if there is one. A stall may pass."""
        stall = f"no kernel has made progress for {STALL_TICKS * TICK_SECONDS:g} s"
        return self.death or (stall if self._is_stalled else None)

    def submit(self, requests: Sequence[Request], inbox: Inbox) -> None:
        with self._lock:
            if not self.failure:
                self.sequences += sum(len(request.sequences) for request in requests)
                return self._orders.put(partial(self._submit, requests, inbox))
        deliver((inbox, self._loss(request.id)) for request in requests)
        return None

    def abort(self, request_id: str) -> None:
        self.call(partial(self._abort, request_id))

    def call(self, order: Callable[[], object]) -> None:
        """Has the engine's thread run `order` between two steps."""
        self._orders.put(order)

    def stop(self, reason: str = "the engine has been shut down") -> None:
        with self._lock:
            self.failure = self.failure or reason
            self._orders.put(bool)  # This order does nothing but wake the thread.
        # Either thread may be the one to free the engine, and a daemon thread that does so while
        # the interpreter ends aborts the process. So both are joined, at the latest on exit.
        if threading.current_thread() in (self._thread, self._watcher):
            for thread in (self._thread, self._watcher):
                atexit.register(thread.join, STALL_TICKS * TICK_SECONDS)
            return
        # A kernel that hangs must not keep the process from ending.
        while self._thread.is_alive() and not self._is_stalled:
            self._thread.join(TICK_SECONDS)
        self._stopped.set()
        self._watcher.join()

    def _run(self) -> None:
        try:
            while not self.failure:
                if (self.engine.busy or self.engine.has_chores) and self._orders.empty():
                    self._step()
                else:
                    self._orders.get()()
        except BaseException as error:
            logger.exception("the engine has stopped")
            self.stop(f"the engine has stopped: {error!r}")
        with contextlib.suppress(queue.Empty):
            while True:
                self._orders.get_nowait()()
        self._deliver([*map(self._loss, self._inboxes)])
        self.engine.close()
        self._stopped.set()

    def _step(self) -> None:
        self._turns += 1
        try:
            outputs = self.engine.step(has_news=self._orders.qsize)
        except Exception as error:
            if self.engine.executor.failure:
                return self.stop(self.engine.executor.failure)
            logger.exception("a step failed")
            if fault := self.engine.fault():
                return self.stop(fault)
            self._deliver(self._abort_failed(error))
        else:
            self._deliver(outputs)
        finally:
            self._turns += 1

    def _watch(self) -> None:
        """A slow step is no stall, for as long as its kernels work."""
        still, before = 0, None
        while not self._stopped.wait(TICK_SECONDS):
            now = self._turns, self.engine.executor.progress()
            still, before = still + 1 if now == before and now[0] % 2 else 0, now
            self._is_stalled = still >= STALL_TICKS
            if still == STALL_TICKS:
                logger.error("the engine has stalled: %s", self.trouble)

    def _submit(self, requests: Sequence[Request], inbox: Inbox) -> None:
        for request in requests:
            self._inboxes[request.id] = inbox, len(request.sequences)
            if not self.failure:
                self.engine.submit(request)

    def _abort(self, request_id: str) -> None:
        if not self.failure and (output := self.engine.abort(request_id)):
            self._deliver([output])

    def _abort_failed(self, error: Exception) -> list[Failure]:
        """Ends the requests that a StepError names. Any other error ends them all."""
        named = error.request_ids if isinstance(error, StepError) else None
        cause = error.__cause__ if named else error
        failure = EngineError(f"a step of the engine failed: {cause!r}")
        outputs = {id_: self.engine.abort(id_, "error") for id_ in named or self._inboxes}
        return [
            Failure(id_, failure, cause, out if named else None) for id_, out in outputs.items()
        ]

    def _loss(self, request_id: str) -> Failure:
        return Failure(request_id, EngineError(self.failure), is_lost=True)

    def _deliver(self, events: Iterable[Event]) -> None:
        addressed = []
        for event in events:
            inbox, sequences = self._inboxes[event.request_id]
            if isinstance(event, Failure) or event.finished:
                del self._inboxes[event.request_id]
                with self._lock:
                    self.sequences -= sequences
            addressed.append((inbox, event))
        deliver(addressed)


class Replicas:
    """Any thread may call these methods."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.loops = [EngineLoop(engine) for engine in engines]
        self._turn = 0

    @property
    def death(self) -> str | None:
        """The reason why none will ever work again, if there is one."""
        return self.loops[0].death if all(loop.death for loop in self.loops) else None

    def check_health(self) -> None:
        if all(loop.trouble for loop in self.loops):
            raise EngineError(self.loops[0].trouble)

    def submit(self, requests: Sequence[Request], inbox: Inbox) -> None:
        """The requests that go to one replica reach it together, and so can share a step."""
        well = [loop for loop in self.loops if not loop.trouble] or self.loops[:1]
        shares: dict[EngineLoop, list[Request]] = {loop: [] for loop in well}
        loads = {loop: loop.sequences for loop in well}

        def cost(loop: EngineLoop) -> float:
            return loads[loop] - AFFINITY_SEQUENCES * loop.engine.cached_share(request)

        for request in requests:
            self._turn = (self._turn + 1) % len(well)  # Ties go round.
            chosen = min(well[self._turn :] + well[: self._turn], key=cost) if well[1:] else well[0]
            shares[chosen].append(request)
            loads[chosen] += len(request.sequences)
        for loop, share in shares.items():
            loop.submit(share, inbox)

    def abort(self, request_id: str) -> None:
        for loop in self.loops:
            loop.abort(request_id)

    def reset_prefix_cache(self) -> None:
        for loop in self.loops:
            loop.call(loop.engine.reset_prefix_cache)

    def stop(self) -> None:
        for loop in self.loops:
            loop.stop()
