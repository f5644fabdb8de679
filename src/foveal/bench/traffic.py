"""Decides when each request is sent."""

import asyncio
import math
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import numpy as np

from foveal.bench.client import Client
from foveal.bench.reply import Reply
from foveal.bench.spool import SpooledBody
from foveal.errors import FovealError
from foveal.utils.openai_client import ServerError

RETRY_SECONDS = 0.25

T = TypeVar("T")


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Gamma gaps, scaled so that the last request is due at `count / rate` whatever the seed."""
    gaps = np.ones(count)
    if math.isfinite(burstiness):
        # With a small shape, every draw may underflow to 0.
        gaps = np.random.default_rng(seed).gamma(burstiness, size=count) + sys.float_info.min
    times: list[float] = (gaps.cumsum() / gaps.sum() * (count / rate)).tolist()
    return times


async def send_all(
    client: Client,
    bodies: Sequence[SpooledBody],
    arrivals: Sequence[float],
    concurrency: int | None,
    on_reply: Callable[[], object],
) -> tuple[list[Reply], float]:
    """Sends each body when it is due and a slot is free. Returns the replies and the duration."""
    slots = asyncio.Semaphore(concurrency or len(bodies))

    async def send(body: SpooledBody, due: float) -> Reply:
        reply = await client.send(body, origin)
        reply.queue_time = max(0.0, reply.start - due)
        slots.release()
        on_reply()
        return reply

    tasks = []
    origin = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for body, due in zip(bodies, arrivals, strict=True):
            # Even with nothing to wait for, this lets the requests in flight read their chunks.
            await asyncio.sleep(origin + due - time.perf_counter())
            await slots.acquire()
            tasks.append(group.create_task(send(body, due)))
    return [task.result() for task in tasks], time.perf_counter() - origin


async def when_ready(attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Repeats the attempt until it succeeds or the time is up. With 0 seconds, tries once."""
    cause = ""
    try:
        async with asyncio.timeout(seconds or None):
            while True:
                try:
                    return await attempt()
                except ServerError as error:
                    if not seconds:
                        raise
                    if str(error) != cause:
                        print(f"Waiting for the server: {error}", file=sys.stderr)
                    cause = str(error)
                await asyncio.sleep(RETRY_SECONDS)
    except TimeoutError:
        cause = cause or "it did not finish a reply"
        raise FovealError(f"the server was not ready within {seconds:g} s: {cause}") from None
