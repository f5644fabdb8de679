"""The JSON files that benchmarks leave."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from foveal.errors import InputError

# Keys may be added within a version. Removing a key or changing its meaning raises the version.
FORMAT_VERSION = 1


class ResultFile:
    """A path is tried before the run, so that a bad one wastes no run. None saves nothing."""

    def __init__(self, path: Path | None, append: bool = False) -> None:
        self.path, self._append = path, append
        if path:
            with _writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                existed = os.path.lexists(path)
                path.open("a").close()
                if not existed:
                    path.unlink()

    def save(self, result: Mapping[str, Any]) -> None:
        if path := self.path:
            line = json.dumps({"format_version": FORMAT_VERSION, **result}, allow_nan=False) + "\n"
            with _writing(path), path.open("a" if self._append else "w") as file:
                # vLLM leaves its last line open.
                kept = path.read_bytes() if self._append and path.is_file() else b""
                file.write(line if kept[-1:] in b"\n" else "\n" + line)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error
