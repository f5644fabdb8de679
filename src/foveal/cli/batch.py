"""`foveal batch`: a job over a folder or a list, which resumes after any stop."""

import argparse
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING, Any

from foveal.batch.options import BatchOptions
from foveal.cli.flags import add_engine_flags, add_flags, engine_options, options_from
from foveal.cli.parsing import Parser
from foveal.protocols.options import ProtocolOptions

if TYPE_CHECKING:
    from foveal.batch.job import Survey

SHOWN_ERRORS = 5
LOG_SECONDS = 30  # The time between updates of a bar that goes to a file.


def parser() -> Parser:
    parser = Parser(
        "batch",
        "MODEL INPUT --output FILE [flags]",
        "Writes a row with each item's answer. Run it again, and it goes on where it stopped.",
        surplus="there is one INPUT, so put a glob in quotes",
    )
    parser.add_model()
    parser.add_argument(
        "input", metavar="INPUT", help="a folder, a file, a quoted glob, or a JSONL or CSV list"
    )
    parser.add_argument(
        "--output", "-o", required=True, metavar="FILE", help="the JSONL file for the rows"
    )
    parser.add_argument("--retry-errors", action="store_true", help="run the failed items again")
    add_flags(parser, "request", BatchOptions)
    add_flags(parser, "as for the server", ProtocolOptions)
    add_engine_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    asked = options_from(arguments, BatchOptions)
    protocol, engine = options_from(arguments, ProtocolOptions), engine_options(arguments)
    from foveal.batch.job import Job
    from foveal.batch.output import OutputChanged

    job = Job(arguments.input, arguments.output, arguments.retry_errors, asked, engine, protocol)
    with closing(Report(arguments.output)) as report, closing(job.rows(report.start)) as rows:
        try:
            for row in rows:
                report.count(row)
        except OutputChanged:
            report.has_summary = False
            raise


class Report:
    """Shows the progress bar and the summary. A job that is stopped gets a summary too."""

    def __init__(self, output: str) -> None:
        self._output = output
        self._bar: Any = None
        self.has_summary = True
        self._answers = self._errors = self._cut_off = 0

    def start(self, survey: "Survey") -> None:
        from tqdm import tqdm

        self._survey, self._start = survey, time.monotonic()
        self._bar = tqdm(
            total=survey.items,
            initial=survey.answers + survey.errors,
            unit="item",
            dynamic_ncols=True,
            smoothing=0,  # Rows come in bursts, so only the mean rate foretells the end.
            mininterval=0.1 if sys.stderr.isatty() else LOG_SECONDS,
            maxinterval=LOG_SECONDS,
        )

    def count(self, row: dict[str, Any]) -> None:
        if error := row.get("error"):
            self._errors += 1
            self._bar.set_postfix_str(f"{self._errors} failed", refresh=False)
            if self._errors <= SHOWN_ERRORS:
                self._bar.write(f"foveal: {_printable(error['message'][:500])}", file=sys.stderr)
        else:
            self._answers += 1
            choices = row["response"]["body"].get("choices", ()) if "response" in row else [row]
            self._cut_off += any(choice.get("finish_reason") == "length" for choice in choices)
        self._bar.update()

    def close(self) -> None:
        if self._bar is None:
            return
        self._bar.close()
        if not self.has_summary:
            return
        survey, new = self._survey, self._answers + self._errors
        answers, errors = survey.answers + self._answers, survey.errors + self._errors
        lines = [
            f"{answers} answered and {errors} failed, of {survey.items} in {self._output}. "
            f"This run added {new} in {time.monotonic() - self._start:.1f} s."
        ]
        if self._cut_off:
            lines.append(f"{self._cut_off} of those were cut off by --max-tokens or the context.")
        if errors:
            lines.append("--retry-errors runs the failed ones again.")
        if answers + errors < survey.items:
            lines.append("The same command resumes the job.")
        print(*lines, sep="\n", file=sys.stderr)


def _printable(text: str) -> str:
    """A file's name or a line's text must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
