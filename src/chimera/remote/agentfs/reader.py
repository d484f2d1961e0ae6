"""Reads an AgentFS database into a new workspace."""

import os
import sqlite3
import stat
from collections.abc import Callable
from contextlib import ExitStack, closing
from types import NoneType

from chimera import events, paths, text
from chimera.errors import UsageError, WorkspaceError
from chimera.linux import dirfd, host
from chimera.policy.options import Policy
from chimera.remote import builder
from chimera.remote.agentfs import FORMAT, ROOT_INODE, calls, database
from chimera.remote.agentfs.database import Database
from chimera.remote.builder import MAX_LIST_SIZE, WorkspaceBuilder
from chimera.remote.entries import HARD_LINK, NO_OWNER, PortableEntry
from chimera.remote.path_map import PathMap
from chimera.workspace import bases, manifest
from chimera.workspace.archive import foreign
from chimera.workspace.archive.reader import MAX_BYTES
from chimera.workspace.manifest import Manifest, NewerFormatError
from chimera.workspace.progress import Progress
from chimera.workspace.state import ABSENT, DELETED, DIRECTORY, FIFO, FILE, LINK, UNKNOWN, State
from chimera.workspace.store import Store, WorkspaceDir

_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: DIRECTORY, stat.S_IFLNK: LINK, stat.S_IFIFO: FIFO}
_FILES = {b"bases": bases.FILE, b"copies": bases.COPIES, b"events": events.FILE}
_SCHEMAS = (b"0.0", b"0.1", b"0.2", b"0.3", b"0.4")
_MAYBE_NUMBER, _MAYBE_TEXT = (int, NoneType), (bytes, NoneType)


def import_(
    store: Store,
    path: bytes,
    name: str | None,
    moves: PathMap,
    progress: Progress,
    say: Callable[[str], None],
) -> WorkspaceDir:
    """The new workspace is returned open and locked."""
    with builder.new_workspace(store, name, f"import {text.show(path)}") as new:
        try:
            with database.opened(path, new) as db:
                warnings = _DatabaseReader(db, new, progress).read(path, moves)
        except UsageError:
            raise
        except NewerFormatError as flaw:
            raise WorkspaceError(
                f"{text.show(path)} uses {flaw}, which is newer than this Chimera; "
                "upgrade chimera-sandbox to import it"
            ) from None
        except (sqlite3.Error, ValueError, OverflowError) as flaw:
            raise WorkspaceError(
                f"{text.show(path)} cannot be imported: {text.escape(str(flaw)[:500])}; give a "
                "database that AgentFS or `chimera workspace export` made"
            ) from None
    for warning in warnings:
        say(warning)
    return new


class _DatabaseReader:
    """Fills one new workspace from the tables."""

    def __init__(self, db: Database, new: WorkspaceDir, progress: Progress) -> None:
        self._db, self._new, self._progress = db, new, progress
        if not all(map(db.columns, ("fs_inode", "fs_dentry", "fs_data"))):
            raise ValueError("it lacks AgentFS's tables")
        self._own, config = db.pairs("chimera_config"), db.pairs("fs_config")
        if (schema := config.get(b"schema_version", b"0.0")) not in _SCHEMAS:
            raise NewerFormatError(f"AgentFS's schema {text.quote(schema[:20])}")
        if int(self._own.get(b"format", 0)) > FORMAT:
            raise NewerFormatError(f"format {int(self._own[b'format'])}")
        self._chunk = int(config.get(b"chunk_size", 4096))
        if self._chunk <= 0:
            raise ValueError("its chunk_size is not positive")
        self._files: dict[int, bytes] = {}
        """The first name of each file."""

    def read(self, file: bytes, moves: PathMap) -> list[str]:
        """Returns what the user should know."""
        top = self._db.pairs("fs_overlay_config").get(b"base_path") or os.getcwdb()
        top = top.rstrip(b"/") or paths.ROOT
        if top != paths.ROOT:
            builder.check_path(top)
        described = Manifest(0, top, top, host.home(), (b"(agentfs)", file), Policy())
        if b"manifest" in self._own:
            described = manifest.decode(self._own[b"manifest"])
        self._progress.begin("importing")
        self._own_files()
        records = foreign.read_bases(self._new)
        for path in records.keys() - {paths.ROOT}:
            builder.check_path(path)
        found = self._tree(top)
        self._deletions(top, found)
        if moves.of(top) == top != os.path.realpath(top):
            moves = moves.and_resolved(top)
        described, found, records = moves.carry_out(described, found, records)
        unproven = _fill_in(found, records)

        with closing(WorkspaceBuilder(self._new, found, self._progress)) as tree:
            tree.lay_out(0)
            self._contents(tree, {inode: moves.of(path) for inode, path in self._files.items()})
            tree.finish(described, records)
        warnings = []
        if unproven:
            warnings.append(
                f"AgentFS does not record what {text.count(unproven, 'change')} started from; "
                "`apply` takes them for conflicts, so review them and add --force"
            )
        if keys := sum(1 for _ in self._db.rows("kv_store", key=object)):
            warnings.append(f"left out the key-value store, which has {text.count(keys, 'key')}")
        return warnings

    def _own_files(self) -> None:
        with ExitStack() as stack:
            files, is_torn = {}, False
            for key, name in _FILES.items():
                fd = os.open(name, dirfd.CREATE, 0o600, dir_fd=self._new.fd)
                files[key] = stack.enter_context(open(fd, "wb"))
            rows = self._db.rows("chimera_file", name=bytes, start=int, data=bytes)
            for key, start, data in rows:
                limit = MAX_BYTES if key == b"copies" else MAX_LIST_SIZE
                if key not in files or start != files[key].tell() or start + len(data) > limit:
                    raise ValueError("a row of chimera_file is out of place")
                files[key].write(data)
                is_torn = not data.endswith(b"\n") if key == b"events" else is_torn
            log, known = files[b"events"], int(self._own.get(b"last_call", 0))
            if is_torn:
                log.write(b"\n")
            for number, tool, parameters, error, start, end in self._db.rows(
                "tool_calls",
                id=int,
                name=bytes,
                parameters=_MAYBE_TEXT,
                error=object,
                started_at=(int, float),
                completed_at=(int, float, NoneType),
            ):
                if number > known:
                    words = text.decode(tool), text.decode(parameters or b"")
                    log.write(calls.as_events(*words, error is not None, start, end))
                    if log.tell() > MAX_LIST_SIZE:
                        raise ValueError(f"its tool calls take over {MAX_LIST_SIZE >> 30} GiB")

    def _inodes(self) -> dict[int, PortableEntry]:
        """Each as an entry that has no path yet."""
        found: dict[int, PortableEntry] = {}
        numbers = dict.fromkeys(("ino", "mode", "uid", "gid", "size", "mtime"), int)
        for inode, mode, uid, gid, size, seconds, rest in self._db.rows(
            "fs_inode", **numbers, mtime_nsec=_MAYBE_NUMBER
        ):
            kind = _KINDS.get(mode & 0o170000, DELETED if mode & 0o170000 == stat.S_IFSOCK else "")
            if b"owners" not in self._own:
                uid = gid = NO_OWNER
            mtime, size = seconds * 10**9 + (rest or 0), size if kind == FILE else 0
            found[inode] = PortableEntry(b"", kind, mode & 0o7777, mtime, uid, gid, size)
            builder.check_amounts(len(found), 0)
        for inode, target in self._db.rows("fs_symlink", ino=int, target=bytes):
            if inode in found and found[inode].kind == LINK:
                found[inode] = found[inode]._replace(target=target)
        xattrs: dict[int, dict[str, bytes]] = {}
        for inode, name, value in self._db.rows("chimera_xattr", ino=int, name=bytes, value=bytes):
            xattrs.setdefault(inode, {})[os.fsdecode(name)] = value
        for inode in xattrs.keys() & found.keys():
            found[inode] = found[inode]._replace(xattrs=xattrs[inode])
        return found

    def _tree(self, top: bytes) -> dict[bytes, PortableEntry]:
        inodes = self._inodes()
        held: dict[int, list[tuple[bytes, int]]] = {}
        rows = self._db.rows("fs_dentry", name=bytes, parent_ino=int, ino=int)
        for count, (name, directory, inode) in enumerate(rows, 1):
            builder.check_amounts(count, 0)
            if name in (b"", b".", b"..") or b"/" in name or inode not in inodes:
                raise ValueError(f"the entry {text.quote(name[:200])} makes no sense")
            held.setdefault(directory, []).append((name, inode))
        found: dict[bytes, PortableEntry] = {}
        pending, entered, budget = [(top, ROOT_INODE)], {ROOT_INODE}, MAX_LIST_SIZE
        while pending:
            directory, above = pending.pop()
            for name, inode in held.get(above, ()):
                self._progress.tick()
                path = paths.join(directory, name)
                builder.check_path(path)
                entry = inodes[inode]._replace(path=path)
                if (budget := budget - len(path)) < 0:
                    raise ValueError(f"its paths take over {MAX_LIST_SIZE >> 30} GiB")
                if path in found or inode in entered:
                    raise ValueError(f"{text.quote(path[-200:])} comes twice, or holds itself")
                if not entry.kind:
                    raise ValueError(f"{text.quote(path)} is a device, which no workspace holds")
                if entry.kind == DIRECTORY:
                    entered.add(inode)
                    pending.append((path, inode))
                elif entry.kind == FILE and self._files.setdefault(inode, path) != path:
                    entry = PortableEntry(path, HARD_LINK, target=self._files[inode])
                if entry.kind != DELETED:  # A socket means nothing once its server has ended.
                    found[path] = entry
        return found

    def _deletions(self, top: bytes, found: dict[bytes, PortableEntry]) -> None:
        """AgentFS looks in its own files first, so a whiteout counts only where it has none."""
        deleted = set()
        for (path,) in self._db.rows("fs_whiteout", path=bytes):
            builder.check_path(path)
            deleted.add(paths.join(top, path[1:]))
            builder.check_amounts(len(found) + len(deleted), 0)
        foreign.check_paths((*found, *deleted))
        for path in sorted(deleted):
            above = paths.enclosing(path, found)
            if above is None or (above != path and found[above].kind == DIRECTORY):
                found[path] = PortableEntry(path, DELETED)

    def _contents(self, tree: WorkspaceBuilder, files: dict[int, bytes]) -> None:
        written = 0
        self._progress.begin("importing chunks")
        for inode, number, data in self._db.rows("fs_data", ino=int, chunk_index=int, data=bytes):
            self._progress.tick()
            if len(data) > self._chunk:
                raise ValueError("a chunk is larger than chunk_size")
            written += len(data)
            builder.check_amounts(0, written)
            if inode in files and data != bytes(len(data)):
                tree.write(files[inode], number * self._chunk, data)


def _fill_in(found: dict[bytes, PortableEntry], records: dict[bytes, State]) -> int:
    """Give a base to what AgentFS's own tools wrote. Returns for how many none is known.

    Their directories have modes that nobody chose, so one that the host has is taken from there.
    """
    unknown = 0
    implied: dict[bytes, State | None] = {}
    with dirfd.DirCache(paths.ROOT) as top:
        for path in [path for path in found if found[path].kind == DELETED]:
            if path not in records and builder.unproven(top, path).kind == ABSENT:
                del found[path]
        builder.add_parents(found, records)
        for path in sorted(found):
            kind, base = found[path].kind, records.get(path) or implied.get(paths.parent(path))
            if base is None:
                if kind == DIRECTORY and (same := builder.like_host(top, path)):
                    found[path], base = same
                else:
                    base = builder.unproven(top, path)
                    unknown += base.kind == UNKNOWN
                records[path] = base
            if kind == DIRECTORY:
                implied[path] = bases.implied_by(base)
    return unknown
