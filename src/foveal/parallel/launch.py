"""Starts the ranks of every replica, seats them, and has each replica's ranks meet."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from foveal.errors import InputError
from foveal.extras import needs_extra
from foveal.options import EngineOptions
from foveal.parallel.crew import Crew, Link, RemoteCrew, Solo
from foveal.parallel.rank import Rank
from foveal.parallel.seats import Cores, divide_cores, seat_ranks


@contextmanager
def launched(kind: type[Rank], options: EngineOptions, threads: int | None) -> Iterator[list[Crew]]:
    """A crew for each replica. They go on after the block, unless it raises."""
    if options.distributed_executor_backend == "uni":
        yield [Solo(kind())]
        return
    size, replicas = options.tensor_parallel_size, options.data_parallel_size
    start = _on_ray if options.distributed_executor_backend == "ray" else _on_this_host
    with ExitStack() as on_failure:
        links, cores = [], []
        for link, own in start(kind, size, replicas, threads):
            on_failure.callback(link.kill)
            links.append(link)
            cores.append(own)
        crews: list[Crew] = [RemoteCrew(links[i : i + size]) for i in range(0, len(links), size)]
        for crew in crews:
            on_failure.callback(crew.close)
        _assemble(crews, cores, size)
        yield crews
        on_failure.pop_all()


def _on_this_host(
    kind: type[Rank], size: int, replicas: int, threads: int | None
) -> Iterator[tuple[Link, Cores]]:
    from foveal.parallel.processes import Process

    for cores in divide_cores(size * replicas, threads):
        yield Process(kind), cores


def _on_ray(
    kind: type[Rank], size: int, replicas: int, threads: int | None
) -> Iterator[tuple[Link, Cores]]:
    try:
        from foveal.parallel import ray_cluster
    except ModuleNotFoundError as error:
        raise InputError(needs_extra("the back end 'ray'", "ray")) from error

    ray_cluster.connect()
    count = ray_cluster.cores_per_rank(size * replicas, threads)
    for _ in range(replicas):
        for actor in ray_cluster.place(kind, size, count):
            yield actor, Cores(count)  # Not pinned: Ray's other jobs would not keep off its cores.


def _assemble(crews: Sequence[Crew], cores: Sequence[Cores], size: int) -> None:
    seats = seat_ranks([site for crew in crews for site in crew.call_all(Rank.site)], cores, size)
    for number, crew in enumerate(crews):
        own = seats[number * size : (number + 1) * size]
        crew.call(Rank.sit, {seat.rank: (seat,) for seat in own})
        if size > 1:
            is_one_host = len({seat.site.host for seat in own}) == 1
            [invitation] = crew.call(Rank.invite, {0: (is_one_host,)})
            crew.call_all(Rank.join, invitation)
