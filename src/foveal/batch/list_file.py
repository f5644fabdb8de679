"""The lines of a JSONL or CSV file, which a job reads once to count them and again to run them."""

import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foveal.errors import InputError

MAX_LINE_CHARACTERS = 256 << 20  # The server's default for a body.
RUN_CHARACTERS = 1 << 16
UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    text: str

    @property
    def problem(self) -> str | None:
        if len(self.text) > MAX_LINE_CHARACTERS:
            return f"it is longer than {MAX_LINE_CHARACTERS} characters"
        if not self.text.isascii() and UNDECODED.search(self.text):
            return "it is not UTF-8; save the file in that encoding"
        return None


class ListFile:
    """Every reading gives the lines of the first one, or raises. The file may only grow."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._runs: list[tuple[int, int]] = []  # The length and the hash of each run of lines.

    def __iter__(self) -> Iterator[Line]:
        lines = self._read()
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

    def _read(self) -> Iterator[Line]:
        number = 0
        try:
            with self.path.open("rb") as raw:
                encoding = json.detect_encoding(raw.peek(4)[:4])
                with io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
                    while text := (rest := file.readline(MAX_LINE_CHARACTERS + 1)):
                        while rest and not rest.endswith("\n"):
                            rest = file.readline(1 << 20)
                        number += 1
                        yield Line(number, text.removeprefix("\ufeff"))
        except (OSError, UnicodeError) as error:
            problem = f"{self.path} cannot be read, from line {number + 1} on: {error}"
            raise InputError(problem) from error


def _first_run(lines: Iterator[Line]) -> Iterator[Line]:
    size = 0
    while size < RUN_CHARACTERS and (line := next(lines, None)):
        size += len(line.text)
        yield line
