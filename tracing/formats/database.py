"""A profiler's SQLite file, opened for reading only.

Tables and columns come and go between versions, and a table without rows is often left out.
"""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAGIC = b"SQLite format 3\0"
DAMAGE = (sqlite3.Error, TypeError, ValueError, OverflowError)
"""What reading a damaged file raises, or one whose columns hold other things than expected."""

_BATCH = 1 << 16


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        found = connection.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")
        self.tables: set[str] = {name for (name,) in found}

    def rows(self, table: str, *columns: str) -> Iterator[tuple[Any, ...]]:
        """A column that this file lacks is None, and a table that it lacks has no rows."""
        if table not in self.tables:
            return iter(())
        present = {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}
        chosen = ", ".join(f'"{column}"' if column in present else "NULL" for column in columns)
        return self._connection.execute(f"SELECT {chosen} FROM {table}")

    def slices(self, table: str, *columns: str) -> Iterator[list[tuple[Any, ...]]]:
        """In batches, the columns `start`, `end` and those given, of the rows with an end."""
        rows = (row for row in self.rows(table, "start", "end", *columns) if row[1] is not None)
        while batch := list(itertools.islice(rows, _BATCH)):
            yield list(zip(*batch, strict=True))


@contextlib.contextmanager
def open_database(path: Path) -> Iterator[Database]:
    # `immutable` keeps SQLite from locking the file, or writing a journal beside it.
    address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    with contextlib.closing(sqlite3.connect(address, uri=True)) as connection:
        connection.text_factory = lambda text: text.decode(errors="replace")
        yield Database(connection)
