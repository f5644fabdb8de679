"""Runs a job that writes a file for each input, with its progress bar and its summary."""

from collections.abc import Callable
from contextlib import closing

from foveal.batch.job import Job
from foveal.batch.output import Row
from foveal.batch.results import Results
from foveal.cli.report import Report
from foveal.errors import FovealError

SHOWN_PROBLEMS = 20


def write_results(
    job: Job,
    results: Results,
    output: str,
    unit: str,
    noun: str,
    is_empty: Callable[[Row], bool] = lambda _: False,
    empty: str = "blank",
) -> None:
    """An item is a `unit`, such as a page, of an input that is a `noun`, such as a document."""
    with (
        closing(Report(output, unit)) as report,
        closing(results),
        closing(job.rows(report.start, results.add)) as rows,
    ):
        empties = 0
        try:
            for row in rows:
                report.count(row)
                empties += is_empty(row)
                results.note(row)
        finally:
            report.remarks = [f"{results.count} {noun}(s) are written."]
            report.remarks += [f"{empties} of the new {unit}s are {empty}."] * bool(empties)
            for lines, heading in (
                (results.problems, f"{unit}(s) are incomplete, and marked so"),
                (results.failures, f"{noun}(s) cannot be written"),
            ):
                report.remarks += [f"{len(lines)} {heading}:"] * bool(lines)
                report.remarks += [f"  {line}" for line in lines[:SHOWN_PROBLEMS]]
    if results.failures:
        raise FovealError(
            f"not every {noun} is written. The answers are safe, and the same command tries again"
        )
    report.require_an_answer()
