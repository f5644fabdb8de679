"""Scores SmolVLM with lmms-eval on generated documents, in Foveal and in transformers.

Run it again to resume. Without --harness, it only prints the table of what is done.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.accuracy.harness import Sample, evaluate, read_samples, write_task
from benchmarks.common.flags import count, new_parser
from benchmarks.common.measuring import heading, row
from benchmarks.common.servers import SERVE, ServerFailure, started
from benchmarks.common.workloads import VLM
from foveal import FovealError, InputError
from foveal.hub import download as hub
from foveal.utils import checks, system

LONGEST_EDGE = 1024  # Two tiles by two, and the overview.
PART = 50  # Documents in one run of the harness, and so the most that an interruption loses.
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
Run = Mapping[int, Sample]  # By the document's index.

parser = new_parser(__doc__)
add = parser.add_argument
add("--harness", type=Path, metavar="PYTHON", help="an interpreter that has lmms-eval")
add("--run", dest="runs", action="append", choices=RUNS, help="default: all")
add("--documents", type=int, default=200, help="default: %(default)s")
add("--seed", type=int, default=0, help="default: %(default)s")
add("--threads", type=count, default=system.kernel_threads(), help="shared by a server's ranks")
add("--out", type=Path, default=Path("build/accuracy"), help="default: %(default)s")


def command(run: str, threads: int) -> list[object]:
    if run == REFERENCE:
        script = Path(__file__).parents[1] / "peers/server.py"
        flags = f"--port {{port}} --threads {threads} --longest-edge {LONGEST_EDGE}"
        return [sys.executable, script, "transformers", hub.locate(VLM), *flags.split()]
    threads = max(1, threads // (2 if run == "2-ranks" else 1))
    flags = f"--num-threads {threads} --mm-processor-kwargs.size.longest_edge {LONGEST_EDGE}"
    return [*SERVE, VLM, *flags.split(), *SETTINGS[run].split()]


def complete(run: str, folder: Path, harness: Path, documents: range, threads: int) -> None:
    parts = {folder / run / f"{n:05}.jsonl": documents[n : n + PART] for n in documents[::PART]}
    missing = {part: indices for part, indices in parts.items() if not part.exists()}
    if not missing:
        return
    (log := folder / run / "server.log").parent.mkdir(exist_ok=True)
    # Foveal's requests share steps. transformers' would only queue, towards the client's timeout.
    at_once = 1 if run == REFERENCE else 4
    try:
        with started(command(run, threads), log=log) as server:
            for part, indices in missing.items():
                evaluate(harness, folder / "task", server.url, at_once, indices, part)
                print(f"{run}: {indices.stop} of {len(documents)}", file=sys.stderr)
    except ServerFailure as error:
        raise FovealError(f"{run}: {error} ({log})") from error


def table(runs: Mapping[str, Run], reference: str) -> str:
    """Each run's score, and how it differs from the reference's on the same documents."""
    lines = [heading("", "Documents", "ANLS", "Difference", "Identical answers")]
    for name, run in runs.items():
        if len(run) > 1:
            comparison = _compared(name, run, runs[reference] if name != reference else {})
            lines.append(row(name, len(run), _mean([s.anls for s in run.values()]), *comparison))
    return "\n".join(lines)


def _compared(name: str, run: Run, reference: Run) -> tuple[str, str]:
    pairs = [(run[index], reference[index]) for index in run.keys() & reference.keys()]
    if any(ours.prompt_tokens != theirs.prompt_tokens for ours, theirs in pairs):
        raise FovealError(f"{name} and the reference had prompts of different lengths")
    if len(pairs) < 2:
        return "", ""
    same = sum(ours.text == theirs.text for ours, theirs in pairs)
    differences = [ours.anls - theirs.anls for ours, theirs in pairs]
    return _mean(differences, sign="+"), f"{same} of {len(pairs)}"


def _mean(values: Sequence[float], sign: str = "") -> str:
    """With its standard error."""
    return f"{fmean(values):{sign}.4f} ± {stdev(values) / math.sqrt(len(values)):.4f}"


def main(
    harness: Path | None, runs: list[str] | None, documents: int, seed: int, threads: int, out: Path
) -> None:
    folder = out.absolute() / f"seed-{seed}-{checks.integer('--documents', documents, 2)}"
    if harness:
        if not harness.is_file():
            raise InputError(f"--harness: {harness} is not an interpreter")
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "task").exists():
            write_task(folder / "task", seed, documents)
        for run in runs or RUNS:
            complete(run, folder, harness, range(documents), threads)
    done = {run: read_samples(*(folder / run).glob("*.jsonl")) for run in RUNS}
    if not any(done.values()):
        raise InputError(f"{folder} has no results. Give --harness to make them")
    print(table(done, REFERENCE if done[REFERENCE] else "bf16"))
