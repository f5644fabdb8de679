"""Ids in a temporary database, so that memory does not grow with their number."""

import sqlite3
from typing import Any, NamedTuple

from foveal.errors import FovealError


class Entry(NamedTuple):
    digest: str = ""
    is_error: bool = False
    offset: int = 0  # Of its row in the output.


class Index:
    def __init__(self) -> None:
        # With no name, SQLite spills into a file that no crash can leave behind.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._run("CREATE TABLE ids (id PRIMARY KEY, digest, is_error, offset) WITHOUT ROWID")

    def add(self, id_: str, entry: Entry = Entry()) -> bool:  # noqa: B008
        """Returns False if the id was there already."""
        statement = "INSERT OR IGNORE INTO ids VALUES (?, ?, ?, ?)"
        return self._run(statement, _blob(id_), _blob(entry.digest), *entry[1:]).rowcount == 1

    def get(self, id_: str) -> Entry | None:
        found = self._run(
            "SELECT digest, is_error, offset FROM ids WHERE id = ?", _blob(id_)
        ).fetchone()
        return (
            Entry(found[0].decode(errors="surrogatepass"), bool(found[1]), found[2])
            if found
            else None
        )

    def clear(self) -> None:
        self._run("DELETE FROM ids")

    def close(self) -> None:
        self._database.close()

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise FovealError(f"the job's ids cannot be kept in TMPDIR: {error}") from error


def _blob(text: str) -> bytes:
    """A file's name, or a damaged row, need not be valid Unicode."""
    return text.encode(errors="surrogatepass")
