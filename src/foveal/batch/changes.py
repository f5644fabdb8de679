"""Tells whether a row is still its item's. As in git, a file is read only if its stat is new."""

import os
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from foveal.batch.digests import digest, whole_digest
from foveal.batch.items import BatchItem
from foveal.batch.output import Entry, Output, Row
from foveal.batch.parts import pixel_digest_of
from foveal.media.documents import PageInFile
from foveal.media.urls import path_in

# Two writes within one tick of a file system's clock leave the same times. FAT's is the longest.
TICK_NS, COARSE_TICK_NS = 20 * 10**6, 2 * 10**9


class Stat(NamedTuple):
    size: int
    modified: int
    changed: int  # The ctime, which no program can set back.
    inode: int


class Amendment(NamedTuple):
    fields: Row  # These bring the row up to date, and most rows need none.
    is_touched: bool = False  # Whether the file has changed, though not its pixels.


def file_fields(item: BatchItem) -> Row:
    """What a row records of its item's files. They are hashed before the model sees them."""
    if not (stats := _stats(item)):
        return {}
    digests = []
    for file in stats:
        with suppress(OSError):  # The item's row will say why.
            digests.append(_content_digest(*file))
    return {"file_digest": digest(digests), "file_stat": _stat_digest(stats)}


def amendment(item: BatchItem, entry: Entry, output: Output) -> Amendment | None:
    """Returns None if the item has changed in a way that bears on its row."""
    stats = _stats(item)
    if entry.digest == item.digest and entry.file_stat == _stat_digest(stats):
        return Amendment({})
    row, now = output.row(item.id) or {}, {"digest": item.digest, **file_fields(item)}
    seems_same = all(row[key] == now.get(key) for key in ("digest", "file_digest") if key in row)
    if seems_same and ("file_digest" in row or not _needs_pixels(item, row, stats, output)):
        return Amendment(now)
    if "pixel_digest" in row and row["pixel_digest"] == pixel_digest_of(item):
        return Amendment(now, is_touched=not seems_same)
    return None


def _needs_pixels(
    item: BatchItem, row: Row, stats: list[tuple[Path, Stat]], output: Output
) -> bool:
    """Is asked of a row with no hash of its whole file, of which only the pixels can tell more.

    Another PDFium or other fonts give other pixels, so a PDF that predates the job is trusted.
    """
    is_drawn = any(isinstance(page, PageInFile) and page.drawn_from for _, page in item.media)
    is_trusted = is_drawn and all(each.modified < output.job_written_ns for _, each in stats)
    return "pixel_digest" in row and not is_trusted


def _stat_digest(stats: list[tuple[Path, Stat]]) -> str | None:
    return digest([each for _, each in stats]) if stats else None


def _stats(item: BatchItem) -> list[tuple[Path, Stat]]:
    stats = []
    for path in _paths(item):
        with suppress(OSError, ValueError):
            if stat.S_ISREG((s := path.stat()).st_mode):
                stats.append((path, Stat(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino)))
    return stats


def _paths(item: BatchItem) -> Iterator[Path]:
    """Messages can name files too, by path or by URL."""
    left: list[object] = [] if item.problem else [item.media, item.messages, item.request]
    while left:
        if isinstance(value := left.pop(), Mapping):
            left += value.values()
        elif isinstance(value, list | tuple):
            left += value
        elif isinstance(value, PageInFile):
            left.append(value.file)
        elif isinstance(value, os.PathLike):
            yield Path(value)
        elif isinstance(value, str) and value[:5].lower() == "file:":
            with suppress(ValueError):
                yield Path(path_in(value))


@lru_cache(64)  # Each page of a document, and each question about a video, has the same file.
def _content_digest(path: Path, status: Stat) -> str | None:
    tick = TICK_NS if status.changed % 10**9 else COARSE_TICK_NS
    if 0 <= (age := time.time_ns() - status.changed) < tick:
        time.sleep((tick - age) / 1e9)
    return whole_digest(path)
