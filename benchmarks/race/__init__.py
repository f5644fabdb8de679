"""Measures Foveal and its peers over HTTP, and writes the results, a table and a chart."""

import datetime
import itertools
import os
import platform
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common.checkpoints import locate
from benchmarks.common.engines import Engine, all_engines
from benchmarks.common.flags import new_parser
from benchmarks.common.measuring import in_new_process, in_turns
from benchmarks.common.rounds import RoundFailure, run_round, warm_up
from benchmarks.common.servers import Server, ServerFailure, peak_resident
from benchmarks.common.workloads import MODEL_KEYS, WORKLOADS, Request
from benchmarks.race.chart import svg
from benchmarks.race.results import Record, Results
from benchmarks.race.table import markdown
from foveal import FovealError, InputError
from foveal.backends.native import chosen_isa
from foveal.bench.limits import HardwareLimits, measure_limits
from foveal.utils import checks, system

ROUNDS = {name: 1 if name.endswith("batch") else 2 for name in WORKLOADS}
ROUNDS |= {"three-photos": 1, "chat": 5, "megapixel": 1, "sparse": 3}

parser = new_parser(__doc__, "--peers", "--variant", "--checkpoints")
add = parser.add_argument
add("--engine", action="append", metavar="NAME[=WORKLOAD,...]", help="default: all, on all")
add("--workload", action="append", choices=WORKLOADS, help="default: all")
add("--rounds", action="append", metavar="[WORKLOAD=]N", help=f"default: {ROUNDS}")
add("--timeout", type=float, default=400, help="the most seconds for a start or a round")
add("--out", type=Path, default=Path("build/comparison"), help="also gets the servers' logs")
add("--report", type=Path, metavar="JSON", help="measure nothing, and report these results")
say = partial(print, file=sys.stderr)


class Race:
    """Runs the workloads, model by model, with the engines taking turns."""

    def __init__(self, flags: Namespace) -> None:
        checks.positive("--timeout", flags.timeout)
        engines = all_engines(flags.variant, flags.peers)
        chosen = [name for name in WORKLOADS if name in (flags.workload or WORKLOADS)]
        # The pairs of an engine and a workload that are asked for, and have not failed.
        self._due = set(_entries(flags.engine, [engine.name for engine in engines], chosen))
        self.engines = [e for e in engines if any(e.name == name for name, _ in self._due)]
        workloads = [name for name in chosen if any(name == own for _, own in self._due)]
        machine = str(datetime.date.today()), _processor(), system.kernel_threads(), chosen_isa()
        self.results = Results(*machine, workloads, [engine.describe() for engine in self.engines])
        self._rounds = _rounds(flags.rounds or [], workloads)
        self._flags, self._seeds = flags, itertools.count()

    def run(self) -> None:
        self._measure_limits()
        for model in MODEL_KEYS:
            if names := [name for name in self.results.workloads if WORKLOADS[name].model == model]:
                self._run_model(model, names)

    def _run_model(self, model: str, names: Sequence[str]) -> None:
        try:
            path = locate(model, self._flags.checkpoints)
        except (FovealError, ImportError) as error:
            for engine in self.engines:
                self._leave_blank(engine.name, names, f"{model} is not at hand: {error}")
            return
        with ExitStack() as stack:
            servers = []
            for engine in self.engines:
                if own := [name for name in names if (engine.name, name) in self._due]:
                    try:
                        servers.append(self._start(stack, engine, model, path, own))
                    except (ServerFailure, RoundFailure) as error:
                        self._leave_blank(engine.name, own, str(error))
            for place, name in enumerate(names):
                rounds = [WORKLOADS[name].new_round(self._seeds) for _ in range(self._rounds[name])]
                in_turns(partial(self._take_turn, names[place:], rounds), servers, len(rounds))
                self._measure_limits()

    def _start(
        self, stack: ExitStack, engine: Engine, model: str, path: Path, names: Sequence[str]
    ) -> tuple[Server, Record]:
        key, timeout = MODEL_KEYS[model], self._flags.timeout
        log = self._flags.out / f"{engine.name}-{key}.log"
        server = stack.enter_context(engine.started(model, path, log=log, timeout=timeout))
        say(f"{key}, {engine.name}: ready in {server.ready:.1f} s")
        warm_up(server, (WORKLOADS[name] for name in names), self._seeds)
        record = {"engine": engine.name, "model": key, "ready": server.ready, "peak_resident": None}
        self.results.servers.append(record)
        return server, record

    def _take_turn(
        self, names: Sequence[str], rounds: list[list[Request]], side: tuple[Server, Record], n: int
    ) -> None:
        """Runs round `n` of the first of the workloads that are left for this model."""
        (server, record), name = side, names[0]
        if (engine := record["engine"], name) not in self._due:
            return
        try:
            round_ = run_round(server, WORKLOADS[name], rounds[n])
        except RoundFailure as error:
            self._leave_blank(engine, [name], str(error))
        except ServerFailure as error:
            self._leave_blank(engine, names, str(error))
        else:
            times = f"first token {round_.first_token:.3f} s, then {round_.per_token * 1e3:.1f} ms"
            say(f"{name} {n + 1}/{len(rounds)}, {engine}: {round_.duration:.2f} s; {times}")
            self.results.rounds.append({"engine": engine, "workload": name, **round_._asdict()})
            record["peak_resident"] = peak_resident(server.process.pid) or None
        self.results.save(self._flags.out / "results.json")

    def _measure_limits(self) -> None:
        for isa in sorted({self.results.isa, *(e.isa for e in self.engines if e.isa)}):
            limits = in_new_process(_limits, isa, self.results.threads)
            say(f"{isa}: {limits.flops / 1e9:.0f} GFLOP/s, {limits.bandwidth / 1e9:.1f} GB/s")
            self.results.limits.append({"isa": isa, **limits._asdict()})

    def _leave_blank(self, engine: str, names: Iterable[str], reason: str) -> None:
        for name in names:
            if (engine, name) in self._due:
                self._due.remove((engine, name))
                say(f"{name}, {engine}: {reason}")
                self.results.blanks.append({"engine": engine, "workload": name, "reason": reason})


def _limits(isa: str, threads: int) -> HardwareLimits:
    os.environ["FOVEAL_ISA"] = isa
    return measure_limits(threads)


def _entries(
    choices: Sequence[str] | None, engines: Sequence[str], workloads: Sequence[str]
) -> Iterator[tuple[str, str]]:
    for choice in choices or engines:
        engine, _, own = choice.partition("=")
        checks.one_of("--engine", engine, engines)
        for name in own.split(",") if own else workloads:
            checks.one_of("in --engine, the workload", name, workloads)
            yield engine, name


def _rounds(choices: Sequence[str], workloads: Sequence[str]) -> dict[str, int]:
    rounds = dict(ROUNDS)
    for choice in sorted(choices, key=lambda choice: "=" in choice):  # A named one wins.
        name, _, count = choice.rpartition("=")
        if not count.isdecimal() or int(count) < 1:
            raise InputError(f"--rounds needs a count of at least 1, not {choice!r}")
        if name:
            checks.one_of("in --rounds, the workload", name, workloads)
        rounds |= dict.fromkeys([name] if name else workloads, int(count))
    return rounds


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    # A virtual machine's name for it often hides the generation.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def _report(results: Results, folder: Path) -> None:
    (folder / "table.md").write_text(table := markdown(results))
    (folder / "chart.svg").write_text(svg(results))
    print(table)


def main(report: Path | None, out: Path, **flags: Any) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if report:
        if given := [name for name, value in flags.items() if value != parser.get_default(name)]:
            raise InputError(f"--report measures nothing, so it takes no --{given[0]}")
        _report(Results.load(report), out)
        return
    race = Race(Namespace(out=out, **flags))
    try:
        race.run()
    finally:
        race.results.save(out / "results.json")
        if race.results.rounds:
            _report(race.results, out)
    if not race.results.rounds:
        raise FovealError("nothing was measured")
