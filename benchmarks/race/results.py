"""A race's raw measurements, their JSON file, and the scores that the table and the chart show."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.common.workloads import QUANTIZED, VLM, WORKLOADS
from foveal import InputError
from foveal.bench.limits import HardwareLimits

# Keys may be added within a version. It rises when one is removed, or changes its meaning.
FORMAT_VERSION = 1

Record = dict[str, Any]
Pick = Callable[[Iterable[float]], float]  # One figure for several measurements.


@dataclass
class Results:
    date: str
    processor: str
    threads: int
    isa: str  # The one that Foveal chooses.
    workloads: list[str]
    engines: list[Record]  # name, version, note, commands, env, and isa unless it is a peer
    limits: list[Record] = field(default_factory=list)  # isa, flops, bandwidth
    servers: list[Record] = field(default_factory=list)  # engine, model, ready, peak_resident
    rounds: list[Record] = field(default_factory=list)  # engine, workload, and a Round's fields
    blanks: list[Record] = field(default_factory=list)  # engine, workload, reason

    def save(self, path: Path) -> None:
        # A run that is cut short leaves a whole file.
        partial = path.with_suffix(".partial")
        contents = {"format_version": FORMAT_VERSION, **asdict(self)}
        partial.write_text(json.dumps(contents, indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            contents = json.loads(path.read_text())
            if (version := contents.pop("format_version")) != FORMAT_VERSION:
                raise ValueError(f"its format is version {version}, not {FORMAT_VERSION}")
            return cls(**contents)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} holds no results: {error}") from error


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
        tokens = {"first_token": workload.prompt_tokens, "per_token": 1}
        rate = tokens.get(self.time, workload.requests * workload.output_tokens) / seconds
        return digits({"s": seconds, "ms": seconds * 1000, "tokens/s": rate}[self.unit])


def _figures(name: str) -> list[Figure]:
    if WORKLOADS[name].at_once > 1:
        return [Figure(f"{name} output", name, "duration", "tokens/s")]
    if name in ("4-bit", *QUANTIZED):
        phases = {"prefill": "first_token", "decode": "per_token"}
        return [Figure(f"{name} {phase}", name, phases[phase], "tokens/s") for phase in phases]
    first = Figure(f"{name}, first token", name, "first_token", "ms" if name == "chat" else "s")
    later = Figure(f"{name}, per token", name, "per_token", "ms")
    return [first] if WORKLOADS[name].model == VLM else [first, later]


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
    for figure in (figure for name in results.workloads for figure in _figures(name)):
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
    return HardwareLimits(*(pick(t[name] for t in trials) for name in HardwareLimits._fields))


def peer_names(results: Results) -> list[str]:
    return [engine["name"] for engine in results.engines if not engine["isa"]]


def describe_limits(results: Results, isa: str, pick: Pick = max) -> str:
    limits = _limits(results, isa, pick)
    return f"{limits.flops / 1e9:,.0f} GFLOP/s and {limits.bandwidth / 1e9:.1f} GB/s"


def digits(value: float) -> str:
    """Three significant ones, or all before the point."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
