"""What the table and the chart show: each engine's median time, against the limit and the peers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from benchmarks.common.workloads import QUANTIZED, WORKLOADS
from benchmarks.race.results import Results
from foveal.bench.limits import HardwareLimits

Pick = Callable[[Iterable[float]], float]  # One figure for several measurements.


class Figure(NamedTuple):
    label: str
    workload: str
    time: str  # A field of a round.
    unit: str

    def limit(self, limits: HardwareLimits) -> float:
        """The least time, in seconds."""
        workload = WORKLOADS[self.workload]
        first = workload.first_token_flops / limits.flops
        each = workload.bytes_per_token / limits.bandwidth
        duration = workload.requests * (first + workload.output_tokens * each)
        return {"first_token": first, "per_token": each, "duration": duration}[self.time]

    def show(self, seconds: float) -> str:
        workload = WORKLOADS[self.workload]
        tokens = {
            "first_token": workload.prompt_tokens,
            "per_token": 1,
            "duration": workload.requests * workload.output_tokens,
        }[self.time]
        return digits({"s": seconds, "ms": seconds * 1000, "tokens/s": tokens / seconds}[self.unit])


FIGURES = [
    Figure("photo, first token", "photo", "first_token", "s"),
    Figure("three photos, first token", "three-photos", "first_token", "s"),
    Figure("chat, first token", "chat", "first_token", "ms"),
    Figure("chat, per token", "chat", "per_token", "ms"),
    Figure("long, first token", "long", "first_token", "s"),
    Figure("long, per token", "long", "per_token", "ms"),
    Figure("4-bit prefill", "4-bit", "first_token", "tokens/s"),
    Figure("4-bit decode", "4-bit", "per_token", "tokens/s"),
    Figure("megapixel, first token", "megapixel", "first_token", "s"),
    Figure("megapixel, per token", "megapixel", "per_token", "ms"),
    Figure("hybrid, first token", "hybrid", "first_token", "s"),
    Figure("hybrid, per token", "hybrid", "per_token", "ms"),
    Figure("sparse, first token", "sparse", "first_token", "s"),
    Figure("sparse, per token", "sparse", "per_token", "ms"),
    Figure("batch output", "batch", "duration", "tokens/s"),
]
for _name in QUANTIZED:
    FIGURES += [
        Figure(f"{_name} prefill", _name, "first_token", "tokens/s"),
        Figure(f"{_name} decode", _name, "per_token", "tokens/s"),
        Figure(f"{_name}, 16 at once", f"{_name}-batch", "duration", "tokens/s"),
    ]


@dataclass(frozen=True)
class Score:
    figure: Figure
    limit: float  # At the best of the run's measurements, so that noise can only lower a share.
    usual_limit: float  # At their median, which is nearer to what a shared machine gave a round.
    times: dict[str, list[float]]  # Each round's, for the engines that have a result.
    peers: list[str]

    def seconds(self, engine: str) -> float:
        return median(self.times[engine])

    def spread(self, engine: str) -> float:
        """Half of the range, as a share of the median."""
        return (max(self.times[engine]) - min(self.times[engine])) / 2 / self.seconds(engine)

    def share(self, engine: str) -> float:
        return self.limit / self.seconds(engine)

    def usual_share(self, engine: str) -> float:
        return self.usual_limit / self.seconds(engine)

    def lead(self, engine: str) -> float | None:
        """How many times faster than the best peer. Below 1, it loses."""
        best = min((self.seconds(peer) for peer in self.peers if peer in self.times), default=None)
        return None if best is None else best / self.seconds(engine)


def scores(results: Results, isa: str) -> list[Score]:
    best, usual = (_limits(results, isa, pick) for pick in (max, median))
    # The rounds before a failure would be a biased sample.
    failed = {(blank["engine"], blank["workload"]) for blank in results.blanks}
    rows = []
    for figure in FIGURES:
        if figure.workload in results.workloads:
            times: dict[str, list[float]] = {}
            for round_ in results.rounds:
                engine, workload = round_["engine"], round_["workload"]
                if workload == figure.workload and (engine, workload) not in failed:
                    times.setdefault(engine, []).append(round_[figure.time])
            limits = figure.limit(best), figure.limit(usual)
            rows.append(Score(figure, *limits, times, peer_names(results)))
    return rows


def _limits(results: Results, isa: str, pick: Pick) -> HardwareLimits:
    trials = [trial for trial in results.limits if trial["isa"] == isa]
    return HardwareLimits(
        *(pick(trial[name] for trial in trials) for name in HardwareLimits._fields)
    )


def peer_names(results: Results) -> list[str]:
    return [engine["name"] for engine in results.engines if not engine["isa"]]


def describe_limits(results: Results, isa: str, pick: Pick = max) -> str:
    limits = _limits(results, isa, pick)
    return f"{limits.flops / 1e9:,.0f} GFLOP/s and {limits.bandwidth / 1e9:.1f} GB/s"


def digits(value: float) -> str:
    """Three significant ones, or all before the point."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
