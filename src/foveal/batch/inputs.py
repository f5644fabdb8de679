"""A job's input, as items with distinct ids."""

import glob
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import Any

from foveal.batch.index import Index
from foveal.batch.items import BatchItem, Record, read_item
from foveal.batch.list_file import ListFile
from foveal.batch.lists import read_csv, read_jsonl
from foveal.errors import InputError

logger = logging.getLogger("foveal")

READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_jsonl),
    **dict.fromkeys((".csv", ".tsv"), read_csv),
}
MAX_WARNINGS = 20


class Inputs:
    """`excluded` are the job's own files, which may lie in the folder."""

    def __init__(self, source: object, excluded: Collection[Path] = ()) -> None:
        self._excluded = excluded
        self._warned: set[str] = set()
        self._list: ListFile | None = None
        self._objects: Iterable[Any] = ()
        self.path: Path | None = None  # Only items that come from a path can be read twice.
        if isinstance(source, str | os.PathLike):
            if not os.fspath(source):
                raise InputError("the input is an empty name")
            self.path = Path(os.path.expanduser(source))
            if not (os.path.isfile(self.path) or os.path.isdir(self.path) or _is_glob(self.path)):
                raise InputError(f"{self.path} is not a file, a folder or a glob")
        elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
            self._objects = source
        else:
            raise InputError(f"inputs must be a path or an iterable, not {type(source).__name__}")
        if self.path and os.path.isfile(self.path) and self.path.suffix.lower() in READERS:
            self._list = ListFile(self.path)

    @property
    def are_files(self) -> bool:
        return self.path is not None and self._list is None

    def __iter__(self) -> Iterator[BatchItem]:
        folder = self.path.parent if self.path and self._list else Path()
        with closing(Index()) as seen:
            for number, record in enumerate(self._records(), 1):
                item = read_item(record, number, folder)
                while not seen.add(item.id):
                    problem = f"an earlier item has the id {item.id[:200]!r}"
                    item = BatchItem(
                        f"{item.id}#{number}", item.place, 0, problem, request=item.request
                    )
                self._warn_of_metadata(item)
                yield item

    def _records(self) -> Iterator[Record]:
        if self.path is None:
            return (_from_object(each, n) for n, each in enumerate(self._objects, 1))
        return (
            READERS[self.path.suffix.lower()](self._list) if self._list else self._files(self.path)
        )

    def _files(self, path: Path) -> Iterator[Record]:
        """An id is the path from the folder, or from the glob's start, wherever those lie."""
        found: Iterable[Path]
        if os.path.isdir(path):
            root, found = path, _walk(path)
        elif os.path.isfile(path):
            root, found = path.parent, [path]
        else:
            root = Path(*takewhile(lambda part: not _is_glob(part), path.parts))
            matches = sorted(glob.iglob(str(path), recursive=True))
            found = (Path(match) for match in matches if not os.path.isdir(match))
        names = {each.name for each in self._excluded}
        for file in found:
            if not (file.name in names and Path(os.path.realpath(file)) in self._excluded):
                name = str(file.relative_to(root))
                yield Record(name, {"id": name, "file": file})

    def _warn_of_metadata(self, item: BatchItem) -> None:
        """Without this warning, a misspelled column would silently give wrong answers."""
        for name in item.metadata:
            if name[:80] not in self._warned and len(self._warned) < MAX_WARNINGS:
                self._warned.add(name[:80])
                logger.warning("the model does not see %a, which is copied as metadata", name[:80])


def _from_object(value: object, number: int) -> Record:
    if not isinstance(value, Mapping):
        is_named = isinstance(value, str | os.PathLike) and not str(value).startswith("data:")
        value = {"id": str(value) if is_named else None, "file": value}
    return Record(f"item {number}", value, is_from_python=True)


def _is_glob(path: object) -> bool:
    return any(character in str(path) for character in "*?[")


def _walk(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Leaves out what is hidden. A folder that cannot be listed is an item, and gets its error."""
    if (real := os.path.realpath(folder)) in above:  # A link to a folder that holds it.
        return
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        yield folder
        return
    for name in names:
        path = folder / name
        yield from _walk(path, (*above, real)) if os.path.isdir(path) else [path]
