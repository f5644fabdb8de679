"""The lines of a JSONL or CSV file, which a job reads once to count them and again to run them."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from foveal.errors import InputError
from foveal.utils.text_file import Line, read_lines

RUN_CHARACTERS = 1 << 16


class ListFile:
    """Every reading gives the lines of the first one, or raises. The file may only grow."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._runs: list[tuple[int, int]] = []  # The length and the hash of each run of lines.

    def __iter__(self) -> Iterator[Line]:
        lines = read_lines(self.path, strict=False)
        for length, before in self._runs:
            if hash(run := tuple(islice(lines, length))) != before:
                raise InputError(
                    f"{self.path} has changed while it was being read, so the job has stopped. "
                    "The same command resumes it"
                )
            yield from run
        while run := tuple(_first_run(lines)):
            self._runs.append((len(run), hash(run)))
            yield from run


def _first_run(lines: Iterator[Line]) -> Iterator[Line]:
    size = 0
    while size < RUN_CHARACTERS and (line := next(lines, None)):
        size += len(line.text)
        yield line
