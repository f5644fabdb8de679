"""Computes vLLM's figures from replies, under the keys of its result file."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from foveal.bench.client import Reply


def summary(
    replies: Sequence[Reply],
    duration: float,
    percentiles: Sequence[float],
    goodput_ms: Mapping[str, float],
) -> dict[str, Any]:
    """A failed request counts as failed, and towards nothing else."""
    done = [reply for reply in replies if not reply.error]
    inputs = sum(reply.input_tokens for reply in done)
    outputs = sum(reply.output_tokens for reply in done)
    good = sum(
        all(1000 * getattr(reply, metric) <= limit for metric, limit in goodput_ms.items())
        for reply in done
    )
    figures = {
        "duration": duration,
        "completed": len(done),
        "failed": len(replies) - len(done),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(done) / duration,
        "request_goodput": good / duration if goodput_ms else None,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        "max_output_tokens_per_s": _peak_output(done),
        "max_concurrent_requests": _peak_concurrency(done),
    }
    for metric, seconds in {
        "ttft": [reply.ttft for reply in done],
        "tpot": [reply.tpot for reply in done if reply.output_tokens > 1],
        "itl": [gap for reply in done for gap in reply.itls],
        "e2el": [reply.e2el for reply in done],
    }.items():
        values = 1000 * np.array(seconds or [0.0])
        statistics = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
        statistics |= {f"p{rank:g}": np.percentile(values, rank) for rank in percentiles}
        figures |= {f"{name}_{metric}_ms": float(value) for name, value in statistics.items()}
    return figures | {
        "latencies": [reply.e2el for reply in replies],
        "queue_times": [reply.queue_time for reply in replies],
    }


def details(replies: Sequence[Reply]) -> dict[str, Any]:
    return {
        "input_lens": [reply.input_tokens for reply in replies],
        "output_lens": [0 if reply.error else reply.output_tokens for reply in replies],
        "ttfts": [reply.ttft for reply in replies],
        "itls": [reply.itls for reply in replies],
        "start_times": [reply.start for reply in replies],
        "generated_texts": [reply.text for reply in replies],
        "errors": [reply.error for reply in replies],
    }


def _peak_output(replies: Sequence[Reply]) -> float:
    """The most tokens in a whole second. A reply's tokens are spread evenly over its chunks."""
    first = min((reply.start for reply in replies), default=0.0)
    tokens: defaultdict[int, float] = defaultdict(float)
    for reply in replies:
        for second, chunks in Counter(int(time - first) for time in reply.chunk_times).items():
            tokens[second] += reply.output_tokens * chunks / len(reply.chunk_times)
    return max(tokens.values(), default=0.0)


def _peak_concurrency(replies: Sequence[Reply]) -> int:
    changes = [(r.start, 1) for r in replies] + [(r.chunk_times[-1], -1) for r in replies]
    return max(accumulate(change for _, change in sorted(changes)), default=0)
