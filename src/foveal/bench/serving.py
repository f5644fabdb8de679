"""The run of `bench serve`, which sends samples and times their replies."""

import asyncio
import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from foveal.bench.client import Client, Reply, SpooledBody, spooled
from foveal.bench.datasets import Sample
from foveal.bench.options import Load, Server
from foveal.errors import FovealError
from foveal.prompts.tokenizer import Tokenizer
from foveal.utils.openai_client import ServerError

MAX_CAUSES_SHOWN = 5
RETRY_SECONDS = 0.25

T = TypeVar("T")


@dataclass
class Benchmark:
    server: Server
    load: Load
    tokenizer: Tokenizer
    fields: Mapping[str, Any]  # Every request has these fields.
    show_progress: bool

    def run(self, samples: Iterator[Sample]) -> tuple[list[Reply], float]:
        """Returns the replies and the duration. At least one reply is a success."""
        load, prompts = self.load, []
        # Warm-ups and the ready check get their own samples, so they cache no timed prompt.
        count = load.num_prompts + load.num_warmups + bool(load.ready_check_timeout_sec)

        def requests() -> Iterator[dict[str, Any]]:
            with self._bar("Preparing", count, leave=False) as bar:
                for sample in itertools.islice(samples, count):
                    prompts.append(sample.prompt)
                    yield self._request(sample)
                    bar.update()

        with spooled(requests()) as bodies:
            replies, duration = asyncio.run(self._send(bodies))
        self._count_unreported_tokens(replies, prompts)
        return replies, duration

    def _request(self, sample: Sample) -> dict[str, Any]:
        if self.server.chat:
            own = {"messages": sample.messages(), "max_completion_tokens": sample.output_tokens}
        else:
            own = {"prompt": sample.prompt, "max_tokens": sample.output_tokens}
        return {**own, "stream": True, "stream_options": {"include_usage": True}, **self.fields}

    async def _send(self, bodies: Sequence[SpooledBody]) -> tuple[list[Reply], float]:
        load = self.load
        measured = bodies[: load.num_prompts]
        warmups = bodies[load.num_prompts :][: load.num_warmups]
        arrivals = arrival_times(len(measured), load.request_rate, load.burstiness, load.seed)
        async with Client(self.server) as client:
            if load.ready_check_timeout_sec:
                await when_ready(partial(_probe, client, bodies[-1]), load.ready_check_timeout_sec)
            if warmups:
                await self._phase("warm-up", client, warmups, [0.0] * len(warmups))
            return await self._phase("request", client, measured, arrivals)

    async def _phase(
        self, noun: str, client: Client, bodies: Sequence[SpooledBody], arrivals: Sequence[float]
    ) -> tuple[list[Reply], float]:
        concurrency = self.load.max_concurrency
        with self._bar(f"{noun.capitalize()}s", len(bodies)) as bar:
            replies, duration = await send_all(client, bodies, arrivals, concurrency, bar.update)
        causes = Counter(reply.error for reply in replies if reply.error)
        if causes.total() == len(replies):
            raise FovealError(f"every {noun} failed: {replies[0].error}")
        for cause, count in itertools.islice(causes.items(), MAX_CAUSES_SHOWN):
            print(f"foveal: {count} of {len(replies)} {noun}s failed: {cause}", file=sys.stderr)
        return replies, duration

    def _count_unreported_tokens(self, replies: Sequence[Reply], prompts: Sequence[str]) -> None:
        encode = self.tokenizer.encode
        unreported = [
            (reply, prompt)
            for reply, prompt in zip(replies, prompts, strict=False)
            if not (reply.error or (reply.input_tokens and reply.output_tokens))
        ]
        for reply, prompt in unreported:
            text = reply.text.encode(errors="replace").decode()  # JSON can hold lone surrogates.
            reply.input_tokens = reply.input_tokens or len(encode(prompt, not self.server.chat))
            reply.output_tokens = reply.output_tokens or len(encode(text, False))
        if unreported:
            print(
                f"foveal: {len(unreported)} replies had no usage, so their tokens were counted "
                "from their text, without images or a chat template",
                file=sys.stderr,
            )

    def _bar(self, title: str, total: int, leave: bool = True) -> Any:
        hidden = not self.show_progress
        return tqdm(desc=title, total=total, unit="req", leave=leave, disable=hidden)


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


def first_model(server: Server, patience: float) -> tuple[str, str]:
    async def ask() -> tuple[str, str]:
        async with Client(server) as client:
            return await when_ready(partial(client.first_model, "/v1/models"), patience)

    return asyncio.run(ask())


async def _probe(client: Client, body: SpooledBody) -> None:
    if cause := (await client.send(body, origin=0.0)).error:
        raise ServerError(cause)
