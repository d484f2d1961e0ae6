"""An untrusted SQLite file, opened so that it can run nothing and every query is one plain scan."""

from __future__ import annotations

import os
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from chimera import text
from chimera.errors import WorkspaceError
from chimera.linux import dirfd
from chimera.workspace import state
from chimera.workspace.store import DRAFTS, WorkspaceDir
from chimera.workspace.tree.copying import copy_content

_MAX_IN_ROW = 32 << 20
_SUFFIXES = (b"", b"-wal")


@contextmanager
def opened(path: bytes, new: WorkspaceDir) -> Iterator[Database]:
    """A copy, since even a reader makes files beside a database that has a write-ahead log."""
    real, copy = os.path.realpath(path), b"%s/%s/agent.db" % (new.path, DRAFTS)
    os.mkdir(DRAFTS, 0o700, dir_fd=new.fd)
    try:
        # The SDK can keep its lock after `close`, so only a change shows that it is at work.
        before = _versions(real)
        if os.path.isfile(real + b"-journal") and os.path.getsize(real + b"-journal"):
            # SQLite would roll it back, and a journal can name other files for that to delete.
            raise ValueError("a write to it is unfinished, as its -journal file shows")
        for suffix in before:
            _copy(real + suffix, copy + suffix)
        if _versions(real) != before:
            raise WorkspaceError(
                f"{text.show(path)} is being written; try again once its program has closed it"
            )
        with closing(sqlite3.connect(copy)) as db:
            yield Database(db)
    finally:
        dirfd.remove_tree(new.fd, DRAFTS)


def _versions(path: bytes) -> dict[bytes, state.State]:
    present = (suffix for suffix in _SUFFIXES if os.path.exists(path + suffix))
    return {suffix: state.of(os.stat(path + suffix)) for suffix in present}


def _copy(source: bytes, target: bytes) -> None:
    with open(os.open(source, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as old:
        status = os.fstat(old.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{text.show(source)} is no regular file")
        with open(os.open(target, dirfd.CREATE, 0o600), "wb", 0) as new:
            copy_content(old.fileno(), new.fileno(), status.st_size)


class Database:
    """Read-only queries on an untrusted database. Text comes as bytes."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.text_factory = bytes
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_IN_ROW)
        for setting in ("trusted_schema = OFF", "cell_size_check = ON", "query_only = ON"):
            db.execute(f"PRAGMA {setting}")
        self._size: int = db.execute("PRAGMA page_count").fetchone()[0]
        self._size *= db.execute("PRAGMA page_size").fetchone()[0]

    def columns(self, table: str) -> set[str]:
        """Empty if there is no such table. A view or a computed column could run for ever."""
        query = "SELECT type, rootpage FROM sqlite_master WHERE name = ? COLLATE NOCASE"
        found = self._db.execute(query, (table,)).fetchall()
        if any(kind != b"table" or not page for kind, page in found):
            raise ValueError(f"{table} is no plain table")
        described = self._db.execute(f"PRAGMA table_xinfo({table})").fetchall()
        if any(column[6] for column in described):
            raise ValueError(f"{table} is no plain table")
        return {text.decode(column[1]).lower() for column in described}

    def rows(self, table: str, **columns: type | tuple[type, ...]) -> Iterator[Any]:
        """None if there is no such table. A column that it lacks is NULL."""
        present = self.columns(table)
        if not present:
            return
        names = ", ".join(f'"{name}"' if name in present else "NULL" for name in columns)
        types = list(columns.values())
        budget = 2 * self._size  # UTF-16 can grow on its way to UTF-8.
        for row in self._db.execute(f"SELECT {names} FROM {table} NOT INDEXED"):
            # Pages that refer to each other, or a long default, let a small file yield without end.
            budget -= 8 + sum(len(value) for value in row if isinstance(value, bytes))
            if budget < 0:
                raise ValueError(f"{table} has more than the file can hold")
            if not all(map(isinstance, row, types)):
                raise ValueError(f"a row of {table} has the wrong form")
            yield row

    def pairs(self, table: str) -> dict[bytes, bytes]:
        found = self.rows(table, key=bytes, value=(bytes, int))
        return {key: b"%d" % value if isinstance(value, int) else value for key, value in found}
