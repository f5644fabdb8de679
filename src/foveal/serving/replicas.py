"""Routes requests among the replicas that are alive."""

from collections.abc import Sequence

from foveal.engine.engine import Engine
from foveal.errors import EngineError
from foveal.requests.request import Request
from foveal.serving.loop import EngineLoop, Reader

# A replica that has all of a prompt cached gets it, until it is this many sequences busier.
AFFINITY_SEQUENCES = 2


class Replicas:
    """Any thread may call these methods."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.loops = [EngineLoop(engine) for engine in engines]
        self._turn = 0

    def check_health(self) -> None:
        if all(loop.trouble for loop in self.loops):
            raise EngineError(self.loops[0].trouble)

    def submit(self, request: Request, reader: Reader) -> Engine:
        """Returns the one that took it."""
        self._turn = (self._turn + 1) % len(self.loops)  # Ties go round.
        loops = self.loops[self._turn :] + self.loops[: self._turn]
        well = [loop for loop in loops if not loop.trouble] or loops[:1]

        def cost(loop: EngineLoop) -> float:
            return loop.sequences - AFFINITY_SEQUENCES * loop.engine.cached_share(request)

        chosen = min(well, key=cost) if len(well) > 1 else well[0]
        chosen.submit(request, reader)
        return chosen.engine

    def abort(self, request_id: str) -> None:
        for loop in self.loops:
            loop.abort(request_id)

    def reset_prefix_cache(self) -> None:
        for loop in self.loops:
            loop.call(loop.engine.reset_prefix_cache)

    def stop(self) -> None:
        for loop in self.loops:
            loop.stop()
