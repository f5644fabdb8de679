"""Files that a job makes from its rows, and that people may have changed since."""

import hashlib
import itertools
import logging
from pathlib import Path

logger = logging.getLogger("foveal")


def whole_digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except FileNotFoundError:
        return None


def set_aside(path: Path, written: str | None) -> None:
    """Renames the file, unless it is still what the job has `written`, so that no edit is lost."""
    if whole_digest(path) not in (None, written):
        names = (path.with_stem(f"{path.stem}.edited-{n}") for n in itertools.count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        logger.warning("%a is not as the job left it, and is kept as %a", str(path), kept.name)
