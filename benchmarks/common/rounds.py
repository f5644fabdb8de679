"""One round of a workload against one server: streamed, greedy, and checked."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.common.servers import Server, ServerFailure
from benchmarks.common.workloads import Request, Workload, warm_up_request
from foveal import FovealError
from foveal.bench import options
from foveal.bench.client import Client, Reply, SpooledBody, spooled
from foveal.bench.serving import send_all

# Engines frame an image's tiles with slightly different tokens. Text must match exactly.
IMAGE_PROMPT_TOLERANCE = 0.01
WARM_UP_TOKENS = 8


class RoundFailure(FovealError):
    """The server refused the workload, or ran something else."""


class Round(NamedTuple):
    """In seconds. The first two are medians over the round's requests."""

    first_token: float
    per_token: float
    duration: float
    prompt_tokens: int


def warm_up(server: Server, workloads: Iterable[Workload], seeds: Iterator[int]) -> None:
    for model, at_once in sorted({(each.model, each.at_once) for each in workloads}):
        requests = [warm_up_request(model, next(seeds)) for _ in range(at_once)]
        send(server, requests, WARM_UP_TOKENS, at_once)


def run_round(server: Server, workload: Workload, requests: Sequence[Request]) -> Round:
    replies, duration = send(server, requests, workload.output_tokens, workload.at_once)
    slack = IMAGE_PROMPT_TOLERANCE * workload.prompt_tokens if requests[0].jpegs else 0
    for reply in replies:
        if (
            abs(reply.input_tokens - workload.prompt_tokens) > slack
            or reply.output_tokens != workload.output_tokens
        ):
            raise RoundFailure(
                f"it read {reply.input_tokens} tokens and wrote {reply.output_tokens}, "
                f"not {workload.prompt_tokens} and {workload.output_tokens}"
            )
    times = median(reply.ttft for reply in replies), median(reply.tpot for reply in replies)
    return Round(*times, duration, replies[0].input_tokens)


def send(
    server: Server, requests: Sequence[Request], tokens: int, at_once: int
) -> tuple[list[Reply], float]:
    """The replies, which all succeeded, and the seconds that they took together."""
    backend = "openai-chat" if requests[0].jpegs else "openai"

    async def exchange(bodies: Sequence[SpooledBody]) -> tuple[list[Reply], float]:
        async with Client(options.Server(backend=backend, base_url=server.url)) as client:
            sending = send_all(client, bodies, [0] * len(bodies), at_once, lambda: None)
            return await asyncio.wait_for(sending, server.timeout)

    with spooled(request.body(tokens) for request in requests) as bodies, server.turn():
        try:
            replies, duration = asyncio.run(exchange(bodies))
        except TimeoutError:
            # It may go on with that work, which would slow its next round.
            raise ServerFailure(f"a round took more than {server.timeout:g} s") from None
    for reply in replies:
        if reply.error:
            raise RoundFailure(reply.error)
    return replies, duration
