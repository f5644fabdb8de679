"""One round of a workload against one server: streamed, greedy, and checked."""

import asyncio
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from benchmarks.common.servers import ServerFailure, ServerProcess
from benchmarks.common.workloads import Request, Workload
from foveal.bench.client import Client
from foveal.bench.datasets.sample import data_url
from foveal.bench.options import Server
from foveal.bench.reply import Reply
from foveal.bench.spool import SpooledBody, spooled
from foveal.bench.traffic import send_all

# Engines frame an image's tiles with slightly different tokens. Text must match exactly.
IMAGE_PROMPT_TOLERANCE = 0.01


class RoundFailure(Exception):
    """The server refused the workload, or ran something else."""


class Round(NamedTuple):
    """In seconds. The first two are medians over the round's requests."""

    first_token: float
    per_token: float
    duration: float
    prompt_tokens: int


def run_round(
    server: ServerProcess, workload: Workload, requests: Sequence[Request], timeout: float
) -> Round:
    replies, duration = send(server, requests, workload.output_tokens, workload.at_once, timeout)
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
    return Round(
        median(reply.ttft for reply in replies),
        median(reply.tpot for reply in replies),
        duration,
        replies[0].input_tokens,
    )


def send(
    server: ServerProcess, requests: Sequence[Request], tokens: int, at_once: int, timeout: float
) -> tuple[list[Reply], float]:
    """The replies, which all succeeded, and the seconds that they took together."""
    target = Server(backend="openai-chat" if requests[0].jpegs else "openai", base_url=server.url)

    async def exchange(bodies: Sequence[SpooledBody]) -> tuple[list[Reply], float]:
        with Client(target) as client:
            sending = send_all(client, bodies, [0] * len(bodies), at_once, lambda: None)
            return await asyncio.wait_for(sending, timeout)

    with spooled(_body(request, tokens) for request in requests) as bodies, server.running():
        try:
            replies, duration = asyncio.run(exchange(bodies))
        except TimeoutError:
            # It may go on with that work, which would slow its next round.
            raise ServerFailure(f"a round took more than {timeout:g} s") from None
    for reply in replies:
        if reply.error:
            raise RoundFailure(reply.error)
    return replies, duration


def _body(request: Request, tokens: int) -> dict[str, Any]:
    body = {
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if not request.jpegs:
        return body | {"prompt": request.prompt}
    urls = [data_url("image/jpeg", jpeg) for jpeg in request.jpegs]
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    content = [*images, {"type": "text", "text": request.prompt}]
    return body | {"messages": [{"role": "user", "content": content}]}
