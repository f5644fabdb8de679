"""An engine that does the host's work while the device runs a step.

A step is scheduled and started before the tokens of the one in flight are known, with placeholders
that the device fills in. Its draws are set only after those tokens have come, so grammars and
penalties see what they always do. A sequence that turns out to have ended costs one wasted row.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from foveal.engine.engine import Engine
from foveal.engine.startup import Parts
from foveal.errors import StepError
from foveal.requests.generation import GenerationRequest
from foveal.scheduler.scheduler import Batch
from foveal.scheduler.sequence import Sequence
from foveal.worker.chunk import Chunk
from foveal.worker.worker import Worker

logger = logging.getLogger("foveal")


class OverlappingEngine(Engine):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._in_flight: list[tuple[Sequence, Chunk]] = []
        # The sequences that ran when a step failed. Until they end, steps do not overlap, so that
        # a second failure can be pinned on one request.
        self._suspects: list[Sequence] = []

    def _step(self, has_news: Callable[[], object]) -> None:
        self._suspects = [sequence for sequence in self._suspects if sequence in self._owners]
        if self._suspects:
            return super()._step(has_news)
        try:
            return self._overlap(has_news)
        except StepError:
            raise
        except Exception:
            if self.executor.failure or not self.scheduler.running:
                raise
            logger.exception("a step failed, and its requests will be computed again")
            self._suspects = [*self.scheduler.running]
            return self._restart()

    def _overlap(self, has_news: Callable[[], object]) -> None:
        with self._placeholders():
            batch, chunks = self._prepare(has_news)
        start = time.monotonic()
        results = self.executor.call_all(Worker.begin_step, chunks)[0]
        earlier = zip(self._in_flight, results, strict=bool(self._in_flight))
        errors = self._accept((s, c, result) for (s, c), result in earlier if s in self._owners)
        self._in_flight = [(s, chunk) for (s, _), chunk in zip(batch, chunks, strict=True)]
        if batch:
            self.scheduler.complete_late(self._set_draws(batch, chunks, errors))
            self.executor.call_all(Worker.begin_draws, chunks)
            self._record(chunks, time.monotonic() - start)
        self._blame(errors)

    def _restart(self) -> None:
        self._in_flight = []
        super()._restart()

    @contextmanager
    def _placeholders(self) -> Iterator[None]:
        """Lends a token to each sequence that is drawing one, unless that will be its last."""
        owners = cast(dict[Sequence, GenerationRequest], self._owners)
        drawing = (sequence for sequence, chunk in self._in_flight if chunk.draws)
        rows = [(s, row) for row, s in enumerate(drawing) if s in owners and owners[s].goes_on(s)]
        for sequence, row in rows:
            sequence.token_ids.append(-1 - row)
        try:
            yield
        finally:
            for sequence, _ in rows:
                sequence.token_ids.pop()

    def _set_draws(self, batch: Batch, chunks: list[Chunk], errors: dict[str, Exception]) -> Batch:
        """Returns the part of the batch that is still wanted. The rest draw greedily, unheard."""
        owners, wanted = cast(dict[Sequence, GenerationRequest], self._owners), []
        for entry, chunk in zip(batch, chunks, strict=True):
            if (request := owners.get(entry[0])) and request.id not in errors:
                try:
                    if chunk.token_ids[-1] < 0:
                        request.set_draws(entry[0], chunk, [])
                    wanted.append(entry)
                except Exception as error:
                    errors[request.id] = error
        return wanted
