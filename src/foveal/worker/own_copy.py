"""Makes a 4-bit copy of a rank's decoder, a piece at a time, to draft with."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from queue import SimpleQueue
from typing import Generic, TypeVar, cast

from foveal.backends.backend import Backend, Part
from foveal.backends.ops import Matrix
from foveal.models.base import Model
from foveal.models.decoders.transformer import Transformer
from foveal.utils.arrays import Floats
from foveal.weights.precision import Format, Loader, PrecisionPlan, Role
from foveal.weights.quant.in_flight import Quantizer
from foveal.weights.source import Sharding, Weights
from foveal.worker.model_spec import ModelSpec

T = TypeVar("T")

SHARE_OF_16_BITS = 0.3  # The codes, with their scales and zero points.


def copy_model(
    spec: ModelSpec, target: Model, ops: Backend, sharding: Sharding, pause: Callable[[], None]
) -> Model:
    """Reads the checkpoint again. The copy has no tower, and shares the target's embeddings."""
    decoder = cast(Transformer, target.decoder)
    unread = {Role.TOWER, Role.CONNECTOR}
    if decoder.head is not decoder.embeddings:
        unread.add(Role.EMBEDDING)

    class Pausing(Quantizer):
        def count(self, weights: int) -> None:
            pause()

    class Sparing(Loader):
        def load_matrix(
            self,
            parts: Sequence[tuple[Role, Part]],
            bias: Floats | None = None,
            gated: bool = False,
        ) -> Matrix:
            return Matrix() if parts[0][0] in unread else super().load_matrix(parts, bias, gated)

    loader = Sparing(ops, DraftPlan(ops.precision), Pausing(ops))
    model = spec.family.build(spec.config, Weights(spec.open_checkpoint(), loader, sharding))
    cast(Transformer, model.decoder).embeddings = decoder.embeddings
    return replace(model, encode=None)


class DraftPlan(PrecisionPlan):
    """An error costs only a draft, so even the head, the keys and the values get 4 bits."""

    def __getitem__(self, role: Role) -> Format:
        return Format(None if role in (Role.ROUTER, Role.OTHER) else "w4a16", None, True)


class Stepwise(Generic[T]):
    """Runs `work(pause)` from one pause to the next. Its thread works only during `advance`."""

    def __init__(self, work: Callable[[Callable[[], None]], T]) -> None:
        self._turns, self._outcomes = SimpleQueue[bool](), SimpleQueue[T | Exception | None]()
        arguments = work, self._turns, self._outcomes
        self._thread = threading.Thread(target=_work, args=arguments, daemon=True)
        self._thread.start()
        weakref.finalize(self, _cancel, self._turns, self._thread)

    def advance(self) -> T | None:
        """Returns the result once there is one."""
        if not self._thread.is_alive():
            raise RuntimeError("its work began before this process was forked")
        self._turns.put(True)
        if isinstance(outcome := self._outcomes.get(), Exception):
            raise outcome
        return outcome


def _work(
    work: Callable[[Callable[[], None]], T],
    turns: SimpleQueue[bool],
    outcomes: SimpleQueue[T | Exception | None],
) -> None:
    def pause() -> None:
        outcomes.put(None)
        if not turns.get():
            raise GeneratorExit

    with contextlib.suppress(GeneratorExit):
        try:
            outcomes.put(work(pause) if turns.get() else None)
        except Exception as error:
            outcomes.put(error)


def _cancel(turns: SimpleQueue[bool], thread: threading.Thread) -> None:
    turns.put(False)
    thread.join()
