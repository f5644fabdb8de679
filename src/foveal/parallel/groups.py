"""How the ranks of one model find each other, and the collectives between hosts."""

import mmap
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, NamedTuple

import numpy as np

from foveal.backends.native.shared_memory import Board
from foveal.backends.ops import Group
from foveal.errors import InputError
from foveal.parallel.placement import Seat
from foveal.utils.arrays import Floats
from foveal.utils.extras import needs_extra

MEETING_TIME = timedelta(minutes=2)
# A slow rank is no fault, and one that hangs is noticed by its crew.
COLLECTIVE_TIME = timedelta(days=7)


class Invitation(NamedTuple):
    place: str  # A file to map, or else the first rank's address.
    port: int | None = None


class Meeting:
    """The first rank invites, and then all join."""

    def __init__(self, seat: Seat) -> None:
        self._rank, self._size, self._address = seat.rank, seat.size, seat.site.address
        self._gpu = seat.hardware.gpu
        self._store: Any = None

    def invite(self, is_one_host: bool) -> Invitation:
        if is_one_host and self._gpu is None and hasattr(os, "memfd_create"):
            # It has no name, so it goes with the last process that holds it, however that ends.
            file = os.memfd_create("foveal-board")
            os.ftruncate(file, Board.size_in_bytes(self._size))
            return Invitation(f"/proc/{os.getpid()}/fd/{file}")
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        listener = socket.create_server((self._address, 0), family=family)
        invitation = Invitation(self._address, listener.getsockname()[1])
        self._store = _distributed().TCPStore(
            *invitation,
            is_master=True,
            timeout=MEETING_TIME,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return invitation

    def join(self, invitation: Invitation) -> Group:
        if invitation.port is None:
            with open(invitation.place, "r+b") as file:
                memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
            return Board(memory, self._rank, self._size)
        store = self._store or _distributed().TCPStore(*invitation, timeout=MEETING_TIME)
        if self._gpu is None:
            return Gloo(store, self._rank, self._size, self._address)
        from foveal.parallel.nccl import Nccl

        return Nccl(store, self._rank, self._size, self._gpu, ip_address(self._address).is_loopback)


class Gloo:
    """Gloo's own sum orders its terms by the tensor's size, so this one gathers them and adds."""

    def __init__(self, store: Any, rank: int, size: int, address: str) -> None:
        self.rank, self.size = rank, size
        gloo = _distributed().ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=address)], COLLECTIVE_TIME
        self._group = gloo(store, rank, size, options)

    def all_reduce(self, x: Floats) -> None:
        first, *others = self._everyones(x, x.shape[1])
        x[...] = sum(others, start=first)

    def all_gather(self, x: Floats, widths: Sequence[int], out: Floats) -> None:
        parts = zip(self._everyones(x, max(widths)), widths, strict=True)
        np.concatenate([part[:, :width] for part, width in parts], axis=1, out=out)

    def _everyones(self, x: Floats, width: int) -> list[Floats]:
        import torch

        own = torch.zeros(len(x), width)
        own.numpy()[:, : x.shape[1]] = x
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._group.allgather([parts], [own]).wait()
        return [part.numpy() for part in parts]


def _distributed() -> Any:
    try:
        import torch.distributed
    except ModuleNotFoundError as error:
        raise InputError(needs_extra("a group of ranks that share no memory", "torch")) from error
    return torch.distributed
