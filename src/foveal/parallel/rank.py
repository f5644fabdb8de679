"""What every rank's process does, whoever has launched it."""

import logging
import os
import pickle
import traceback

from foveal.backends.ops import Group
from foveal.errors import EngineError
from foveal.parallel.groups import Rendezvous, RendezvousAddress
from foveal.parallel.placement import HostInfo, Placement
from foveal.utils import host


class Rank:
    """A subclass adds the work. Its executor calls these methods, one at a time."""

    def __init__(self, host_name: str = "", address: str = "127.0.0.1") -> None:
        self._place = host_name, address
        self.placement: Placement | None = None  # None in the engine's own process.
        self.group: Group | None = None  # None if it has the whole model.

    def progress(self) -> int:
        """A number that keeps changing while it works. Another thread asks."""
        return 0

    def host_info(self) -> HostInfo:
        return HostInfo(*self._place, host.available_memory())

    def take_placement(self, placement: Placement) -> None:
        """Before any thread is started or any weight is touched: both then stay on its node."""
        self.placement, self._rendezvous = placement, Rendezvous(placement)
        os.environ["OMP_NUM_THREADS"] = str(placement.hardware.threads)
        if placement.hardware.pinned:
            os.sched_setaffinity(0, placement.hardware.pinned)
        if not placement.speaks:
            os.environ["TQDM_DISABLE"] = "1"
            logging.getLogger("foveal").setLevel(logging.ERROR)

    def host_rendezvous(self, is_one_host: bool) -> RendezvousAddress:
        return self._rendezvous.host_rendezvous(is_one_host)

    def join(self, address: RendezvousAddress) -> None:
        self.group = self._rendezvous.join(address)

    def answer(self, call: bytes) -> bytes:
        """From a method and its arguments to its result and its error, all pickled."""
        try:
            method, arguments = pickle.loads(call)
            return pickle.dumps((method(self, *arguments), None))
        except Exception as error:
            return pickle.dumps((None, portable(error)))


def portable(error: Exception) -> Exception:
    """In a form that another process can raise, with the traceback that it had here."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = EngineError(repr(error))
    error.__dict__["rank_traceback"] = trace
    return error
