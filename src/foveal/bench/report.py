"""What a benchmark leaves: the report of `bench serve`, and a file of JSON."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from foveal.errors import InputError

WIDTH = 50
# Scripts search a report for vLLM's labels, so they must not change.
TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total Token throughput (tok/s)",
}
HEADINGS = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}
# Keys may be added within a version. Removing a key or changing its meaning raises the version.
FORMAT_VERSION = 1


def report(
    result: Mapping[str, Any], metrics: Sequence[str], percentiles: Sequence[float]
) -> Iterator[str]:
    yield f"{' Serving Benchmark Result ':=^{WIDTH}}"
    for key, label in TOTALS.items():
        if result[key] not in (None, "inf"):
            yield _row(label, result[key])
    for metric in filter(metrics.__contains__, HEADINGS):
        yield f"{HEADINGS[metric]:-^{WIDTH}}"
        for name in ("mean", "median", *(f"p{rank:g}" for rank in percentiles)):
            yield _row(f"{name.capitalize()} {metric.upper()} (ms)", result[f"{name}_{metric}_ms"])
    yield "=" * WIDTH


def _row(label: str, value: float) -> str:
    return f"{label + ':':<40} {value:{'.2f' if isinstance(value, float) else 'd'}}"


class ResultFile:
    """A path is tried before the run, so that a bad one wastes no run. None saves nothing."""

    def __init__(self, path: Path | None, append: bool = False) -> None:
        self.path, self._append = path, append
        if path:
            with _writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                existed = os.path.lexists(path)
                path.open("a").close()
                if not existed:
                    path.unlink()

    def save(self, result: Mapping[str, Any]) -> None:
        if path := self.path:
            line = json.dumps({"format_version": FORMAT_VERSION, **result}, allow_nan=False) + "\n"
            with _writing(path), path.open("a" if self._append else "w") as file:
                # vLLM leaves its last line open.
                kept = path.read_bytes() if self._append and path.is_file() else b""
                file.write(line if kept[-1:] in b"\n" else "\n" + line)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error
