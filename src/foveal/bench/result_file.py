"""The JSON files that benchmarks leave."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foveal.errors import InputError

# Keys may be added within a version. It rises when one is removed, or changes its meaning.
FORMAT_VERSION = 1


class ResultFile:
    """Made before the run, so that a path that cannot be written wastes no run."""

    def __init__(self, path: Path, append: bool = False) -> None:
        self.path, self._append = Path(os.path.expanduser(path)), append
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            existed = os.path.lexists(self.path)
            self.path.open("a").close()
            if not existed:
                self.path.unlink()
        except OSError as error:
            raise self._unwritable(error) from error

    def save(self, result: Mapping[str, Any]) -> None:
        line = json.dumps({"format_version": FORMAT_VERSION, **result}, allow_nan=False) + "\n"
        try:
            # vLLM leaves its last line open.
            kept = self.path.read_bytes() if self._append and self.path.is_file() else b""
            with self.path.open("a" if self._append else "w") as file:
                file.write(line if kept[-1:] in b"\n" else "\n" + line)
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"{self.path} cannot be written: {error.strerror}")
