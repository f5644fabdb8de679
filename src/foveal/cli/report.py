"""The progress bar and the summary of a job."""

import sys
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foveal.batch.job import Survey

SHOWN_ERRORS = 5
LOG_SECONDS = 30  # The time between updates of a bar that goes to a file.


class Report:
    """Shows the progress bar and the summary. A job that is stopped gets a summary too."""

    def __init__(self, output: str | None, unit: str = "item") -> None:
        self._output, self._unit = output, unit
        self.remarks: list[str] = []  # Further lines for the summary.
        self._bar: Any = None
        self.has_summary = True
        self._answers = self._errors = self._cut_off = 0

    def start(self, survey: "Survey") -> None:
        from tqdm import tqdm

        self._survey, self._start = survey, time.monotonic()
        self._bar = tqdm(
            total=survey.items,
            initial=survey.answers + survey.errors,
            unit=self._unit,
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
        place = f" in {self._output}" if self._output else ""
        lines = [
            f"{answers} answered and {errors} failed, of {survey.items}{place}. "
            f"This run added {new} in {time.monotonic() - self._start:.1f} s."
        ]
        if survey.changed:
            lines.append(f"{survey.changed} had changed since they were answered.")
        if survey.touched:
            lines.append(
                f"{survey.touched} had changed only in their metadata, and keep their answers."
            )
        lines += [f"Passed over {count} {what}." for what, count in survey.passed_over.items()]
        lines += map(_printable, self.remarks)
        if self._cut_off and not self.remarks:
            lines.append(f"{self._cut_off} of those were cut off by --max-tokens or the context.")
        if errors and self._output:
            lines.append("--retry-errors runs the failed ones again.")
        if answers + errors < survey.items and self._output:
            lines.append("The same command resumes the job.")
        print(*lines, sep="\n", file=sys.stderr)


def _printable(text: str) -> str:
    """A file's name or a line's text must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
