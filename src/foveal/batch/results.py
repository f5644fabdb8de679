"""Files that a job makes from its rows, and that people may have changed since."""

import itertools
import logging
import os
from pathlib import Path

from foveal.batch.digests import digest, whole_digest

logger = logging.getLogger("foveal")


def fitting_path(folder: Path, stem: str, ending: str) -> Path:
    """A stem that would make the name too long is cut, and ends in a hash that keeps it apart."""
    most = os.pathconf(folder, "PC_NAME_MAX")
    if 0 < most < len(os.fsencode(stem + ending)):
        ending = f"~{digest(stem)[:8]}{ending}"
        while stem and len(os.fsencode(stem + ending)) > most:
            stem = stem[:-1]
    return folder / (stem + ending)


def set_aside(path: Path, written: str | None) -> None:
    """Renames the file, unless it is still what the job has `written`, so that no edit is lost."""
    if whole_digest(path) not in (None, written):
        endings = (f".edited-{n}{path.suffix}" for n in itertools.count(1))
        names = (fitting_path(path.parent, path.stem, ending) for ending in endings)
        kept = path.rename(next(name for name in names if not name.exists()))
        logger.warning("%a is not as the job left it, and is kept as %a", str(path), kept.name)
