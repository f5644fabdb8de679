"""Routes requests among the replicas that are alive."""

from collections.abc import Sequence

from foveal.engine.engine import Engine
from foveal.errors import EngineError
from foveal.requests.request import Request
from foveal.serving.inbox import Inbox
from foveal.serving.loop import EngineLoop

# A replica that has all of a prompt cached gets it, until it is this many sequences busier.
AFFINITY_SEQUENCES = 2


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
