"""Text files as people save them: in UTF-8 or UTF-16, joined, and with any line endings."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from foveal.errors import InputError

MAX_LINE_CHARACTERS = 256 << 20  # The server's default for a body.
NOT_UTF8 = "it is not UTF-8; save the file in that encoding"
UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    text: str

    @property
    def problem(self) -> str | None:
        if len(self.text) > MAX_LINE_CHARACTERS:
            return f"it is longer than {MAX_LINE_CHARACTERS} characters"
        if not self.text.isascii() and UNDECODED.search(self.text):
            return NOT_UTF8
        return None


def decode_text(data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        raise InputError(NOT_UTF8) from None


def read_lines(path: Path, strict: bool = True) -> Iterator[Line]:
    """With `strict`, a line that has a problem is an error."""
    number = 0
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
                while text := (rest := file.readline(MAX_LINE_CHARACTERS + 1)):
                    while rest and not rest.endswith("\n"):
                        rest = file.readline(1 << 20)
                    line = Line(number := number + 1, text.removeprefix("\ufeff"))
                    if strict and line.problem:
                        raise InputError(f"{path}, line {number}: {line.problem}")
                    yield line
    except (OSError, UnicodeError) as error:
        place = f", from line {number + 1} on" if number else ""
        cause = getattr(error, "strerror", error)
        raise InputError(f"{path} cannot be read{place}: {cause}") from error
