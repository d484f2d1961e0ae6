"""Writes a workspace as an AgentFS overlay whose base is the root directory."""

import os
import sqlite3
import stat
import time
from collections import Counter
from contextlib import closing

from chimera import events, paths, text
from chimera.errors import UsageError, WorkspaceError
from chimera.linux import dirfd
from chimera.remote import builder, entries
from chimera.remote.agentfs import FORMAT, ROOT_INODE, calls
from chimera.remote.entries import DIRECTORIES, HARD_LINK, OPAQUE, PortableEntry
from chimera.workspace import bases, history, state, view
from chimera.workspace.progress import Progress
from chimera.workspace.state import DELETED, DIRECTORY, FIFO, FILE, LINK, State
from chimera.workspace.store import WorkspaceDir

_CHUNK = 4096
_TYPES = {
    FILE: stat.S_IFREG,
    DIRECTORY: stat.S_IFDIR,
    OPAQUE: stat.S_IFDIR,
    LINK: stat.S_IFLNK,
    FIFO: stat.S_IFIFO,
}
_ID, _NUMBER = "INTEGER PRIMARY KEY AUTOINCREMENT", "INTEGER NOT NULL"
_PAIRS = "key TEXT PRIMARY KEY, value TEXT NOT NULL"
_TABLES = {
    "fs_config": _PAIRS,
    "fs_overlay_config": _PAIRS,
    "fs_inode": f"ino {_ID}, mode {_NUMBER}, "
    + "".join(f"{name} {_NUMBER} DEFAULT 0, " for name in ("nlink", "uid", "gid", "size"))
    + "".join(f"{name} {_NUMBER}, " for name in ("atime", "mtime", "ctime"))
    + ", ".join(
        f"{n} {_NUMBER} DEFAULT 0" for n in "rdev atime_nsec mtime_nsec ctime_nsec".split()
    ),
    "fs_dentry": f"id {_ID}, name TEXT NOT NULL, parent_ino {_NUMBER}, ino {_NUMBER}, "
    "UNIQUE(parent_ino, name)",
    "fs_data": f"ino {_NUMBER}, chunk_index {_NUMBER}, data BLOB NOT NULL, "
    "PRIMARY KEY (ino, chunk_index)",
    "fs_symlink": "ino INTEGER PRIMARY KEY, target TEXT NOT NULL",
    # The specification has parent_path, and AgentFS's own code inserts rows without it.
    "fs_whiteout": "path TEXT PRIMARY KEY, parent_path TEXT NOT NULL DEFAULT '', "
    f"created_at {_NUMBER}",
    "fs_origin": f"delta_ino INTEGER PRIMARY KEY, base_ino {_NUMBER}",
    "kv_store": f"{_PAIRS}, created_at INTEGER DEFAULT (unixepoch()), "
    "updated_at INTEGER DEFAULT (unixepoch())",
    "tool_calls": f"id {_ID}, name TEXT NOT NULL, parameters TEXT, result TEXT, error TEXT, "
    f"status TEXT NOT NULL DEFAULT 'pending', started_at {_NUMBER}, completed_at INTEGER, "
    "duration_ms INTEGER",
    "chimera_config": _PAIRS,
    "chimera_file": f"name TEXT NOT NULL, start {_NUMBER}, data BLOB NOT NULL",
    "chimera_xattr": f"ino {_NUMBER}, name TEXT NOT NULL, value BLOB NOT NULL",
}
_INDEXES = {
    "idx_fs_dentry_parent": "fs_dentry(parent_ino, name)",
    "idx_fs_whiteout_parent": "fs_whiteout(parent_path)",
    "idx_kv_store_created_at": "kv_store(created_at)",
    "idx_tool_calls_name": "tool_calls(name)",
    "idx_tool_calls_started_at": "tool_calls(started_at)",
}


def export(workspace: WorkspaceDir, path: bytes, progress: Progress) -> None:
    with view.explained(f"write {text.show(path)}"):
        # SQLite would play a log that an earlier database left behind into this one.
        for taken in filter(os.path.lexists, (path, path + b"-wal", path + b"-journal")):
            raise UsageError(f"{text.show(taken)} exists; remove it, or choose another name")
        os.close(os.open(path, dirfd.CREATE, 0o600))
    try:
        with (
            view.reading(workspace, progress, exclusive=True) as opened,
            closing(sqlite3.connect(os.path.abspath(path), isolation_level=None)) as db,
        ):
            workspace.refuse_unfinished()
            db.execute("BEGIN")
            _DatabaseWriter(opened, db).write()
            db.execute("COMMIT")
    except BaseException as error:
        os.unlink(path)
        if isinstance(error, sqlite3.Error | OverflowError):
            raise WorkspaceError(f"cannot write {text.show(path)}: {error}") from None
        raise


def _text_or_blob(name: bytes) -> str | bytes:
    """AgentFS's readers fail on text that is no UTF-8, and pass over a blob."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name


class _DatabaseWriter:
    """Fills the tables from one workspace."""

    def __init__(self, opened: view.WorkspaceView, db: sqlite3.Connection) -> None:
        self._view, self._db = opened, db
        self._now = int(time.time())
        self._inodes = {paths.ROOT: ROOT_INODE}

    def _insert(self, table: str, *values: object) -> None:
        self._db.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values)

    def write(self) -> None:
        opened, workspace = self._view, self._view.workspace
        found, records = entries.of(opened)
        try:
            builder.check_amounts(len(found), sum(entry.size for entry in found))
        except ValueError as flaw:
            raise WorkspaceError(
                f"workspace {workspace.id} cannot be exported, since {flaw}; AgentFS has no holes "
                "in files, so a FILE.tar may do"
            ) from None
        for table, columns in _TABLES.items():
            self._db.execute(f"CREATE TABLE {table} ({columns})")
        for index, columns in _INDEXES.items():
            self._db.execute(f"CREATE INDEX {index} ON {columns}")
        self._insert("fs_config", "chunk_size", str(_CHUNK))
        self._insert("fs_config", "schema_version", "0.4")
        self._insert("fs_overlay_config", "base_path", "/")
        self._tree(found)
        self._bases(records)
        count, commands = 0, history.read(workspace, ("start", "exit"))
        for count, call in enumerate(calls.of_events(commands), 1):
            self._insert("tool_calls", count, *call)
        if workspace.has(events.FILE):
            with open(os.open(events.FILE, dirfd.READ, dir_fd=workspace.fd), "rb") as log:
                while piece := log.read(state.CHUNK):
                    self._insert("chimera_file", "events", log.tell() - len(piece), piece)
        # Grants mean nothing elsewhere, and --env values may be secrets.
        portable = workspace.manifest._replace(policy=workspace.manifest.policy.restrictions())
        self._insert("chimera_config", "format", str(FORMAT))
        self._insert("chimera_config", "manifest", portable.encode().decode())
        self._insert("chimera_config", "last_call", str(count))

    def _tree(self, found: list[PortableEntry]) -> None:
        opened = self._view
        twins = Counter(entry.target for entry in found if entry.kind == HARD_LINK)
        present = {entry.path for entry in found}
        opaque = {entry.path for entry in found if entry.kind == OPAQUE}
        self._inode(PortableEntry(paths.ROOT, DIRECTORY, 0o755, self._now * 10**9), 1)
        opened.progress.begin("exporting", len(found))
        for entry in found:
            opened.progress.tick()
            if entry.kind == DELETED:
                self._white_out(entry.path)
                continue
            if entry.kind != HARD_LINK:
                self._inodes[entry.path] = len(self._inodes) + 1
                self._inode(entry, 1 + twins[entry.path])
            directory, name = paths.split(entry.path)
            inode = self._inodes[entry.target if entry.kind == HARD_LINK else entry.path]
            self._insert("fs_dentry", None, _text_or_blob(name), self._inodes[directory], inode)
            if opaque and entry.kind in DIRECTORIES and paths.enclosing(entry.path, opaque):
                for path in sorted(set(opened.bases.children(entry.path)) - present):
                    self._white_out(path)

    def _white_out(self, path: bytes) -> None:
        self._insert(
            "fs_whiteout", _text_or_blob(path), _text_or_blob(paths.parent(path)), self._now
        )

    def _inode(self, entry: PortableEntry, names: int) -> None:
        inode, (seconds, rest) = self._inodes[entry.path], divmod(entry.mtime, 10**9)
        owner = (os.geteuid(), os.getegid()) if entry.uid == entries.NO_OWNER else entry[4:6]
        size, mode = entry.size or len(entry.target), _TYPES[entry.kind] | entry.mode
        self._insert("fs_inode", inode, mode, names, *owner, size, *[seconds] * 3, 0, *[rest] * 3)
        for name, value in entry.xattrs.items():
            self._insert("chimera_xattr", inode, _text_or_blob(os.fsencode(name)), value)
        if entry.kind == LINK:
            self._insert("fs_symlink", inode, _text_or_blob(entry.target))
        elif entry.size:
            with open(self._view.tree.open(entry.path), "rb") as file:
                pieces = enumerate(iter(lambda: file.read(_CHUNK), b""))
                rows = ((inode, number, piece) for number, piece in pieces)
                self._db.executemany("INSERT INTO fs_data VALUES (?,?,?)", rows)

    def _bases(self, records: dict[bytes, State]) -> None:
        """With only those copies that a base still points to."""
        end = 0
        for path, base in records.items():
            content = self._view.bases.content(path, base)
            records[path] = base._replace(copy=-1 if content is None else end)
            if content:
                self._insert("chimera_file", "copies", end, content)
                end += len(content)
        end = 0
        for line in bases.encode(records.items()):
            self._insert("chimera_file", "bases", end, line)
            end += len(line)
        if entries.keeps_owners():
            self._insert("chimera_config", "owners", "kept")
