"""Each run's score, and how it differs from the reference's on the same documents."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from benchmarks.accuracy.harness import Sample
from foveal.errors import FovealError

Run = Mapping[int, Sample]  # By the document's index.
HEADINGS = ("", "Documents", "ANLS", "Difference", "Identical answers")


def table(runs: Mapping[str, Run], reference: str) -> str:
    rows: list[Sequence[str]] = [HEADINGS]
    for name, run in runs.items():
        if len(run) > 1:
            comparison = _compared(name, run, runs[reference] if name != reference else {})
            rows.append((name, str(len(run)), _mean([s.anls for s in run.values()]), *comparison))
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(HEADINGS) + "|", *lines[1:]])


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
