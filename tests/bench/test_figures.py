"""The arithmetic of `foveal bench serve`, on made-up times."""

import asyncio
import json
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from foveal.bench.client import Client, Reply, SpooledBody
from foveal.bench.figures import details, summary
from foveal.bench.options import Server
from foveal.bench.serving import arrival_times

REPLIES = [
    Reply(0.0, 0.0, [0.25, 0.5, 1.25], input_tokens=10, output_tokens=3),
    Reply(1.0, 0.5, [1.5, 1.75], input_tokens=20, output_tokens=6),  # Several tokens a chunk.
    Reply(1.75, 0.0, [3.25], input_tokens=30, output_tokens=1),
    Reply(1.0, 0.0, [1.125, 9.0], input_tokens=40, output_tokens=2, error="lost"),
]


def test_the_figures_follow_their_definitions():
    figures = summary(REPLIES, 4.0, [75], {})
    assert figures.pop("latencies") == [1.25, 0.75, 1.5, 8.0]
    assert figures.pop("queue_times") == [0, 0.5, 0, 0]
    assert figures == pytest.approx(
        {
            "duration": 4,
            "completed": 3,
            "failed": 1,
            "total_input_tokens": 60,
            "total_output_tokens": 10,
            "request_throughput": 0.75,
            "request_goodput": None,
            "output_throughput": 2.5,
            "total_token_throughput": 17.5,
            "max_output_tokens_per_s": 7,
            "max_concurrent_requests": 2,
            **statistics("ttft", 750, 500, math.sqrt(875_000 / 3), 1000),  # 250, 500, 1500
            **statistics("tpot", 275, 275, 225, 387.5),  # 500, 50
            **statistics("itl", 1250 / 3, 250, math.sqrt(500_000 / 9), 500),  # 250, 750, 250
            **statistics("e2el", 3500 / 3, 1250, math.sqrt(875_000 / 9), 1375),  # 1250, 750, 1500
        }
    )
    assert details(REPLIES)["output_lens"] == [3, 6, 1, 0]


def statistics(metric, *values):
    names = ("mean", "median", "std", "p75")
    return {f"{name}_{metric}_ms": value for name, value in zip(names, values, strict=True)}


@pytest.mark.parametrize(
    ("limits", "good"),
    [({"ttft": 500}, 2), ({"tpot": 50}, 2), ({"ttft": 500, "tpot": 50}, 1), ({"e2el": 700}, 0)],
)
def test_a_good_request_meets_every_limit(limits, good):
    assert summary(REPLIES, 4.0, [], limits)["request_goodput"] == good / 4


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness):
    gaps = np.diff([0, *arrival_times(20_000, 8, burstiness, seed=0)])
    assert gaps.mean() == pytest.approx(1 / 8)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.05, abs=1e-9)


def test_arrivals_at_the_extremes():
    assert arrival_times(3, math.inf, 1, seed=0) == [0, 0, 0]
    assert arrival_times(3, 2, 1e-9, seed=0)[-1] == 1.5


def event(**chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode()


def read(*pieces):
    """Each piece comes at the time of its index."""
    clock = SimpleNamespace(perf_counter=lambda: 0)

    async def request(path, on_data, *_):
        for now, piece in enumerate(pieces):
            clock.perf_counter = lambda now=now: now
            on_data(piece)

    async def send():
        async with Client(Server()) as client:
            client.request = request
            return await client.send(SpooledBody(0, 0, 0), origin=0)

    with mock.patch("foveal.bench.client.time", clock):
        return asyncio.run(send())


STREAM = [
    b": keep-alive\n\n",
    event(choices=[]),
    event(choices=[{"delta": {"role": "assistant"}}]),
    event(choices=[{"delta": {"reasoning": "é\u2028"}}], usage=None),
    event(choices=[{"delta": {"content": "data: b"}, "finish_reason": "length"}]),
    event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 5}),
    b"data:[DONE]",
]


def test_only_chunks_with_choices_are_timed():
    assert read(*STREAM) == Reply(0, 0, [2, 3, 4], "é\u2028data: b", 7, 5)


def test_a_stream_may_be_cut_anywhere():
    reply = read(*(bytes([byte]) for byte in b"".join(STREAM)))
    assert (len(reply.chunk_times), reply.text, reply.output_tokens) == (3, "é\u2028data: b", 5)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (event(error={"message": "no memory"}) + b"data: [DONE]\n\n", "error: no memory"),
        (event(object="error", message="no memory"), "error: no memory"),
        (b"event: error\ndata: no memory\n\n", "error: no memory"),
        (b'error: {"message": "no memory"}\n\n', "error: no memory"),
        (event(choices=[{"finish_reason": "abort"}]), "finish_reason is abort"),
        (b"data: {oops\n\n", "malformed: {oops"),
        (event(choices=[3]), "malformed"),
        (b"", "ended before"),
    ],
)
def test_a_stream_that_goes_wrong_is_a_failure(ending, cause):
    assert cause in read(event(choices=[{"text": "a"}]), ending).error
