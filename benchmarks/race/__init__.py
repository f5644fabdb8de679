"""Measures Foveal and its peers over HTTP, and writes the results, a table and a chart."""

import argparse
import datetime
import platform
import re
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common.engines import Engine, foveal_engine, foveal_variant, load_peers
from benchmarks.common.workloads import WORKLOADS
from benchmarks.race.chart import svg
from benchmarks.race.comparison import Comparison
from benchmarks.race.results import Record, Results
from benchmarks.race.table import markdown
from foveal.backends.native import chosen_isa
from foveal.errors import FovealError, InputError
from foveal.utils import checks, host

ROUNDS = {
    "photo": 2,
    "three-photos": 1,
    "chat": 5,
    "long": 2,
    "batch": 1,
    "4-bit": 2,
    "megapixel": 1,
    "hybrid": 2,
    "sparse": 3,
}
ROUNDS |= {name: 1 if name.endswith("batch") else 2 for name in WORKLOADS.keys() - ROUNDS}
MEASURING = ("peers", "variant", "engine", "workload", "rounds", "checkpoints", "timeout")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--peers", type=Path, metavar="TOML", help="the commands that start other engines")
    add(
        "--variant",
        action="append",
        metavar="'NAME: SETTINGS'",
        help="a further engine, Foveal-NAME: environment variables, then flags",
    )
    add(
        "--engine",
        action="append",
        metavar="NAME[=WORKLOAD,...]",
        help="default: every engine, on every workload",
    )
    add("--workload", action="append", choices=WORKLOADS, help="default: all")
    add(
        "--rounds",
        action="append",
        metavar="[WORKLOAD=]N",
        help="default: " + ", ".join(f"{name}={count}" for name, count in ROUNDS.items()),
    )
    add("--checkpoints", type=Path, default=Path("build/checkpoints"), help="keeps the random ones")
    add("--timeout", type=float, default=400, help="the most seconds for a start or a round")
    add("--out", type=Path, default=Path("build/comparison"), help="also gets the servers' logs")
    add("--report", type=Path, metavar="JSON", help="measure nothing, and report these results")
    return parser


def plan(arguments: argparse.Namespace) -> Comparison:
    engines = [foveal_engine(), *map(foveal_variant, arguments.variant or [])]
    engines += load_peers(arguments.peers) if arguments.peers else []
    names = [engine.name for engine in engines]
    if len(set(names)) < len(names):
        raise InputError(f"the engines' names must differ: {', '.join(names)}")
    workloads = [name for name in WORKLOADS if name in (arguments.workload or WORKLOADS)]
    assigned = _assign(arguments.engine, names, workloads)
    engines = [engine for engine in engines if engine.name in assigned]
    workloads = [name for name in workloads if any(name in own for own in assigned.values())]
    results = Results(
        datetime.date.today().isoformat(),
        _processor(),
        host.kernel_threads(),
        chosen_isa(),
        workloads,
        [_describe(engine) for engine in engines],
    )
    return Comparison(
        engines,
        assigned,
        _rounds(arguments.rounds or [], workloads),
        arguments.checkpoints,
        arguments.out,
        checks.positive("--timeout", arguments.timeout),
        results,
    )


def _assign(
    choices: Sequence[str] | None, engines: Sequence[str], workloads: Sequence[str]
) -> dict[str, Sequence[str]]:
    if not choices:
        return dict.fromkeys(engines, workloads)
    assigned: dict[str, Sequence[str]] = {}
    for choice in choices:
        engine, _, own = choice.partition("=")
        checks.one_of("--engine", engine, engines)
        assigned[engine] = [*assigned.get(engine, []), *(own.split(",") if own else workloads)]
        for name in assigned[engine]:
            checks.one_of("in --engine, the workload", name, workloads)
    return assigned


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


def _describe(engine: Engine) -> Record:
    def without_folders(text: str) -> str:
        return re.sub(r"/[^\s:]*/", "", text)  # Results are made to be published.

    commands = {key: shlex.join(words) for key, words in engine.commands.items()}
    return vars(engine) | {
        "commands": {key: without_folders(text) for key, text in commands.items()},
        "env": {key: without_folders(text) for key, text in engine.env.items()},
    }


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    # A virtual machine's name for it often hides the generation.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def report(results: Results, folder: Path) -> None:
    (folder / "table.md").write_text(table := markdown(results))
    (folder / "chart.svg").write_text(svg(results))
    print(table)


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    # The servers are frozen, in sessions of their own: only an orderly exit ends them.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        if arguments.report:
            for name in MEASURING:
                if getattr(arguments, name) != parser.get_default(name):
                    raise InputError(f"--report measures nothing, so it takes no --{name}")
            report(Results.load(arguments.report), arguments.out)
            return
        comparison = plan(arguments)
        try:
            comparison.run()
        finally:
            if comparison.results.rounds:
                report(comparison.results, arguments.out)
    except FovealError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if not comparison.results.rounds:
        sys.exit("Nothing was measured")


if __name__ == "__main__":
    main()
