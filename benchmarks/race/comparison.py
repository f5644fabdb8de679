"""Runs the workloads, model by model, with the engines taking turns."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.common.engines import Engine
from benchmarks.common.processes import in_new_process
from benchmarks.common.rounds import RoundFailure, run_round, send
from benchmarks.common.servers import ServerFailure, ServerProcess, started
from benchmarks.common.workloads import FOUR_BIT, MODEL_KEYS, QUANTIZED, WORKLOADS, warm_up_request
from benchmarks.full_size import random_checkpoint, saved_in_nf4
from benchmarks.race.results import Results
from foveal.bench.limits import HardwareLimits, measure_limits
from foveal.errors import FovealError
from foveal.hub import download as hub

WARM_UP_TOKENS = 8


@dataclass
class Comparison:
    engines: Sequence[Engine]
    assigned: Mapping[str, Sequence[str]]  # From an engine's name to its workloads.
    rounds: Mapping[str, int]
    checkpoints: Path
    folder: Path  # For the results and the servers' logs.
    timeout: float
    results: Results
    _seeds: Iterator[int] = field(default_factory=itertools.count)

    def run(self) -> None:
        self._measure_limits()
        for model in MODEL_KEYS:
            if names := [name for name in self.results.workloads if WORKLOADS[name].model == model]:
                self._run_model(model, names)

    def _run_model(self, model: str, names: Sequence[str]) -> None:
        try:
            folder = self._locate(model)
        except (FovealError, ImportError) as error:
            for engine in self.engines:
                self._leave_blank(engine.name, names, f"{model} is not at hand: {error}")
            return
        with ExitStack() as stack:
            servers = {}
            for engine in self.engines:
                if own := [name for name in names if self._is_due(engine.name, name)]:
                    try:
                        servers[engine.name] = self._start(stack, engine, model, folder, own)
                    except (ServerFailure, RoundFailure) as error:
                        self._leave_blank(engine.name, own, str(error))
            for name in names:
                for number in range(self.rounds[name]):
                    self._take_turns(servers, name, number)
                self._measure_limits()

    def _locate(self, model: str) -> Path:
        if model in QUANTIZED:
            from benchmarks.common.random_quantized import (
                saved,  # It needs the packages of the tests.
            )

            return saved(model, self.checkpoints)
        if model == FOUR_BIT:
            return saved_in_nf4(random_checkpoint(model, self.checkpoints))
        return hub.locate(model) if "/" in model else random_checkpoint(model, self.checkpoints)

    def _start(
        self, stack: ExitStack, engine: Engine, model: str, folder: Path, names: Sequence[str]
    ) -> ServerProcess:
        key = MODEL_KEYS[model]
        if key not in engine.commands:
            raise ServerFailure("it has no command for this model")
        log = self.folder / f"{engine.name}-{key}.log"
        server, seconds = stack.enter_context(
            started(engine, key, folder, self.results.threads, log, self.timeout)
        )
        _say(f"{key}, {engine.name}: ready in {seconds:.1f} s")
        for at_once in sorted({WORKLOADS[name].at_once for name in names}):
            requests = [warm_up_request(model, next(self._seeds)) for _ in range(at_once)]
            send(server, requests, WARM_UP_TOKENS, at_once, self.timeout)
        self.results.servers.append(
            {"engine": engine.name, "model": key, "ready": seconds, "peak_resident": None}
        )
        return server

    def _take_turns(self, servers: Mapping[str, ServerProcess], name: str, number: int) -> None:
        workload = WORKLOADS[name]
        requests = [workload.make_request(next(self._seeds)) for _ in range(workload.requests)]
        # Back and forth, so that a drift in the machine's speed favours no engine.
        for engine in list(servers)[:: -1 if number % 2 else 1]:
            if not self._is_due(engine, name):
                continue
            try:
                round_ = run_round(servers[engine], workload, requests, self.timeout)
            except RoundFailure as error:
                self._leave_blank(engine, [name], str(error))
            except ServerFailure as error:
                later = self.results.workloads[self.results.workloads.index(name) :]
                lost = [other for other in later if WORKLOADS[other].model == workload.model]
                self._leave_blank(engine, lost, str(error))
            else:
                _say(
                    f"{name} {number + 1}/{self.rounds[name]}, {engine}: {round_.duration:.2f} s; "
                    f"first token {round_.first_token:.3f} s, then {round_.per_token * 1e3:.1f} ms"
                )
                self.results.rounds.append({"engine": engine, "workload": name, **round_._asdict()})
                for record in self.results.servers:
                    if (record["engine"], record["model"]) == (engine, MODEL_KEYS[workload.model]):
                        record["peak_resident"] = servers[engine].peak_resident()
                self._save()

    def _measure_limits(self) -> None:
        for isa in sorted({self.results.isa, *(e.isa for e in self.engines if e.isa)}):
            limits = in_new_process(_limits, isa, self.results.threads)
            _say(f"{isa}: {limits.flops / 1e9:.0f} GFLOP/s, {limits.bandwidth / 1e9:.1f} GB/s")
            self.results.limits.append({"isa": isa, **limits._asdict()})
        self._save()

    def _is_due(self, engine: str, name: str) -> bool:
        failed = ((blank["engine"], blank["workload"]) for blank in self.results.blanks)
        return name in self.assigned[engine] and (engine, name) not in failed

    def _leave_blank(self, engine: str, names: Iterable[str], reason: str) -> None:
        for name in names:
            if self._is_due(engine, name):
                _say(f"{name}, {engine}: {reason}")
                self.results.blanks.append({"engine": engine, "workload": name, "reason": reason})
        self._save()

    def _save(self) -> None:
        self.results.save(self.folder / "results.json")


def _limits(isa: str, threads: int) -> HardwareLimits:
    os.environ["FOVEAL_ISA"] = isa
    return measure_limits(threads)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
