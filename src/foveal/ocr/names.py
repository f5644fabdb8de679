"""The name of each document's results. A source keeps its name in every run and format."""

import json
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path


class Names:
    """Maps sources to stems. The file has a line for each, and only grows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stems: dict[str, str] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, TypeError):  # A run may have stopped within a line.
                source, stem = json.loads(line)
                self._stems[source] = stem
        self._taken = set(map(_folded, self._stems.values()))

    def unnamed(self, sources: Iterable[str]) -> set[str]:
        return {source for source in sources if source not in self._stems}

    def stem(self, source: str) -> str:
        """Of a.pdf and a.png, the first to come gets `a`, and the second its whole name."""
        if source not in self._stems:
            short = source.removesuffix(Path(source).suffix)
            stems = chain([short, source], (f"{source}-{n}" for n in count(2)))
            stem = next(stem for stem in stems if _folded(stem) not in self._taken)
            with self._path.open("a") as file:
                file.write("\n" + json.dumps([source, stem]))
            self._stems[source] = stem
            self._taken.add(_folded(stem))
        return self._stems[source]


def _folded(stem: str) -> str:
    """A file system may ignore case, and how an accent is encoded."""
    return unicodedata.normalize("NFC", stem).lower()
