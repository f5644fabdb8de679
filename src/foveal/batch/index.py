"""Ids in a temporary database, so that memory does not grow with their number."""

import json
import sqlite3
from typing import Any, Self

from foveal.errors import FovealError


class Index:
    """Maps ids to JSON values."""

    def __init__(self) -> None:
        self.count = 0
        # With no name, SQLite spills into a file that no crash can leave behind.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._run("CREATE TABLE ids (id PRIMARY KEY, value) WITHOUT ROWID")

    def add(self, id_: str, value: object = True) -> bool:
        """Returns False if the id was there already."""
        statement = "INSERT OR IGNORE INTO ids VALUES (?, ?)"
        is_new = self._run(statement, _blob(id_), json.dumps(value)).rowcount == 1
        self.count += is_new
        return is_new

    def get(self, id_: str, default: object = None) -> Any:
        found = self._run("SELECT value FROM ids WHERE id = ?", _blob(id_)).fetchone()
        return json.loads(found[0]) if found else default

    def __contains__(self, id_: Any) -> bool:
        return self.get(id_, self) is not self

    def clear(self) -> None:
        self._run("DELETE FROM ids")
        self.count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise FovealError(f"the job's ids cannot be kept in TMPDIR: {error}") from error


def _blob(text: str) -> bytes:
    """A file's name, or a damaged row, need not be valid Unicode."""
    return text.encode(errors="surrogatepass")
