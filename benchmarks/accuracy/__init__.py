"""Scores SmolVLM with lmms-eval on generated documents, in Foveal and in transformers.

Run it again to resume. Without --harness, it only prints the table of what is done.
"""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.accuracy import harness
from benchmarks.accuracy.summary import table
from benchmarks.accuracy.task import write_task
from benchmarks.common.engines import Engine, foveal_engine
from benchmarks.common.servers import ServerFailure, started
from benchmarks.common.workloads import MODEL_KEYS, VLM
from foveal.errors import FovealError, InputError
from foveal.utils import checks, host

LONGEST_EDGE = 1024  # Two tiles by two, and the overview.
PART = 50  # Documents in one run of the harness, and so the most that an interruption loses.
START_SECONDS = 600
REFERENCE = "transformers"
SETTINGS = {
    "bf16": "",
    "2-ranks": "--tensor-parallel-size 2",
    "w8a16": "--quantization w8a16",
    "w4a16": "--quantization w4a16",
    "w8a8": "--quantization w8a8",
    "int8-tower": "--mm-encoder-quantization int8",
    "8-bit": "--mm-encoder-quantization int8 --quantization w8a8",
    "nf4": "--quantization bitsandbytes",
    "float32": "--dtype float32",
}
RUNS = (REFERENCE, *SETTINGS)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("benchmarks/accuracy", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--harness", type=Path, metavar="PYTHON", help="an interpreter that has lmms-eval")
    add("--run", action="append", choices=RUNS, help="default: all")
    add("--documents", type=int, default=200, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--threads", type=int, default=host.kernel_threads(), help="shared by a server's ranks")
    add("--out", type=Path, default=Path("build/accuracy"), help="default: %(default)s")
    return parser


def engine(run: str) -> Engine:
    if run != REFERENCE:
        size = f"--mm-processor-kwargs.size.longest_edge {LONGEST_EDGE}"
        return foveal_engine(run, f"{size} {SETTINGS[run]}")
    flags = f"{{model}} --port {{port}} --threads {{threads}} --longest-edge {LONGEST_EDGE}"
    script = Path(__file__).parents[1] / "peers/transformers_server.py"
    return Engine(run, {MODEL_KEYS[VLM]: [sys.executable, str(script), *flags.split()]}, {}, "")


def complete(run: str, folder: Path, arguments: argparse.Namespace) -> None:
    everything = range(arguments.documents)
    parts = {folder / run / f"{n:05}.jsonl": everything[n : n + PART] for n in everything[::PART]}
    missing = {part: indices for part, indices in parts.items() if not part.exists()}
    if not missing:
        return
    (folder / run).mkdir(exist_ok=True)
    threads = max(1, arguments.threads // (2 if run == "2-ranks" else 1))
    # Foveal's requests share steps. transformers' would only queue, towards the client's timeout.
    at_once = 1 if run == REFERENCE else 4
    task, log = folder / "task", folder / run / "server.log"
    try:
        with (
            started(engine(run), MODEL_KEYS[VLM], Path(VLM), threads, log, START_SECONDS) as up,
            (server := up[0]).running(),
        ):
            for part, indices in missing.items():
                harness.evaluate(arguments.harness, task, server.url, at_once, indices, part)
                print(f"{run}: {indices.stop} of {len(everything)}", file=sys.stderr)
    except ServerFailure as error:
        raise FovealError(f"{run}: {error} ({log})") from error


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    # A server has a session of its own: only an orderly exit ends it.
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    folder = arguments.out.absolute() / f"seed-{arguments.seed}-{arguments.documents}"
    try:
        checks.integer("--documents", arguments.documents, 2)
        checks.integer("--threads", arguments.threads, 1)
        if arguments.harness:
            if not arguments.harness.is_file():
                raise InputError(f"--harness: {arguments.harness} is not an interpreter")
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / "task").exists():
                write_task(folder / "task", arguments.seed, arguments.documents)
            for run in arguments.run or RUNS:
                complete(run, folder, arguments)
        runs = {run: harness.read_samples(*(folder / run).glob("*.jsonl")) for run in RUNS}
        if not any(runs.values()):
            raise InputError(f"{folder} has no results. Give --harness to make them")
        print(table(runs, REFERENCE if runs[REFERENCE] else "bf16"))
    except FovealError as error:
        sys.exit(f"error: {error}")
