"""Ranks as actors on a Ray cluster that is running already."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from foveal.errors import InputError
from foveal.parallel.executor import TICK_SECONDS, RankLost
from foveal.parallel.placement import Hardware
from foveal.parallel.rank import Rank

PLACEMENT_SECONDS = 60


def connect() -> None:
    if ray.is_initialized():
        return
    address = os.environ.get("RAY_ADDRESS") or "auto"  # With none, Ray would start a cluster.
    try:
        ray.init(address, logging_level=logging.WARNING)
    # These also cover a wrong token, another version of Ray or Python, and a malformed address.
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"no Ray cluster could be joined at {address!r}: run `ray start --head`, or set "
            f"RAY_ADDRESS. Ray says: {error}"
        ) from error


def gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def cores_per_rank(ranks: int, threads: int | None) -> int:
    """Returns `threads` if the ranks fit with that many, or by default the most cores that fit."""
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    for cores in [threads] if threads else range(max(nodes), 0, -1):
        if sum(node // cores for node in nodes) >= ranks:
            return cores
    raise InputError(
        f"{ranks} ranks of {threads or 1} CPUs each do not fit the Ray cluster, "
        f"whose nodes have {', '.join(map(str, nodes))} CPUs"
    )


def place(kind: type[Rank], ranks: int, each: Hardware) -> Iterator["Actor"]:
    """Starts the ranks of one replica, on as few nodes as can hold them."""
    needs = {"CPU": each.threads} | ({} if each.gpu is None else {"GPU": 1})
    group = placement_group([needs] * ranks, strategy="PACK")
    with contextlib.ExitStack() as unless_placed:
        unless_placed.callback(remove_placement_group, group)
        if not group.wait(PLACEMENT_SECONDS):
            wanted = f"{each.threads} CPUs" if each.gpu is None else "a GPU and a CPU"
            raise InputError(
                f"the Ray cluster did not free {wanted} for each of {ranks} ranks in "
                f"{PLACEMENT_SECONDS} s. See `ray status`, or ask for fewer ranks or threads"
            )
        unless_placed.pop_all()
    for bundle in range(ranks):
        yield Actor(kind, group, bundle, needs)


class _Host:
    def __init__(self, kind: type[Rank]) -> None:
        node = ray.get_runtime_context().get_node_id()
        self._rank = kind(node, ray.util.get_node_ip_address())

    def answer(self, call: bytes) -> bytes:
        return self._rank.answer(call)

    def progress(self) -> int:
        return self._rank.progress()


class Actor:
    def __init__(self, kind: type[Rank], group: Any, bundle: int, needs: dict[str, int]) -> None:
        where = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
        # The actor's second thread answers heartbeats while the first runs a call.
        host: Any = ray.remote(
            num_cpus=needs["CPU"],
            num_gpus=needs.get("GPU", 0),
            max_concurrency=2,
            scheduling_strategy=where,
        )(_Host)
        self._group, self._actor = group, host.remote(kind)
        self._pulse = self._actor.progress.remote()
        self._is_killed = False

    def send(self, call: bytes) -> None:
        self._reply = self._actor.answer.remote(call)

    def receive(self) -> bytes:
        # Ray can take minutes to notice a lost node, so this polls, and `kill` can end the wait.
        while (reply := self._result(self._reply, TICK_SECONDS)) is None:
            pass
        return bytes(reply)

    def pulse(self) -> int | None:
        progress: int | None = self._result(self._pulse, 0)
        if progress is not None:
            self._pulse = self._actor.progress.remote()
        return progress

    def kill(self) -> None:
        self._is_killed = True
        if ray.is_initialized():  # After a shutdown, any call to Ray would start a cluster.
            with contextlib.suppress(RayError):
                remove_placement_group(self._group)  # This ends its actors.

    def _result(self, promise: Any, seconds: float) -> Any:
        if self._is_killed or not ray.is_initialized():
            raise RankLost("has been shut down")
        try:
            return ray.get(promise) if ray.wait([promise], timeout=seconds)[0] else None
        except RayError as error:
            raise RankLost(f"was lost by Ray: {str(error).strip().splitlines()[-1]}") from error
