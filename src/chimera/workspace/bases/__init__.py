"""Base records: what the host had at a path when the guest changed it.

A path below a directory that the guest made has no record of its own, nor has a name that a listed
directory did not hold. `Bases.of` works those out.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping

from chimera import paths, text
from chimera.linux import dirfd
from chimera.policy.agents import directories
from chimera.workspace import state
from chimera.workspace.state import ABSENT, DIRECTORY, UNKNOWN, State, shared
from chimera.workspace.store import WorkspaceDir

FILE = b"bases.jsonl"
REVISIONS = (b"earlier.jsonl", b"later.jsonl")
COPIES = b"copies"
MAX_COPIED = 1 << 20

_KINDS = {
    kind: kind
    for kind in (state.FILE, DIRECTORY, state.LINK, state.FIFO, state.OTHER, ABSENT, UNKNOWN)
}
_TYPES = [str, *map(type, state.NOTHING)]
_BATCH = 1 << 16


def encode(records: Iterable[tuple[bytes, State]]) -> Iterator[bytes]:
    dumps = json.JSONEncoder(separators=(",", ":")).encode
    for path, base in records:
        yield dumps((text.decode(path), *base)).encode() + b"\n"


def read(directory: int, name: bytes = FILE) -> tuple[dict[bytes, State], int]:
    """The records, and how many bytes of the file they take. Raises ValueError."""
    records: dict[bytes, State] = {}
    length = 0
    try:
        fd = os.open(name, dirfd.READ, dir_fd=directory)
    except FileNotFoundError:
        return records, 0
    with open(fd, "rb") as file:
        while lines := file.readlines(_BATCH):
            if not lines[-1].endswith(b"\n"):
                lines.pop()  # torn by a crash
            length += sum(map(len, lines))
            try:
                rows = json.loads(b"[" + b",".join(lines) + b"]")
            except RecursionError:
                raise ValueError("nested too deeply") from None
            for row in rows:
                if type(row) is not list or list(map(type, row)) != _TYPES or row[1] not in _KINDS:
                    raise ValueError("a record has the wrong form")
                row[1], row[2] = _KINDS[row[1]], shared(row[2])
                row[7], row[8] = shared(row[7]), shared(row[8])
                records[text.encode(row[0])] = tuple.__new__(State, row[1:])
    return records, length


def write(directory: int, name: bytes, records: Mapping[bytes, State]) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with open(os.open(name + b".new", flags, 0o600, dir_fd=directory), "wb") as file:
        file.writelines(encode(records.items()))
        file.flush()
        os.fsync(file.fileno())
    os.rename(name + b".new", name, src_dir_fd=directory, dst_dir_fd=directory)


def implied_by(base: State) -> State | None:
    """The base of a name without a record, in a directory that has this base."""
    if base.kind not in (DIRECTORY, UNKNOWN):
        return state.NOTHING
    if not base.rest:
        return None
    return state.NOTHING if base.rest == ABSENT else state.UNPROVEN


class Bases:
    """The base records of one workspace, with its copies of small files."""

    def __init__(self, stored: WorkspaceDir, earlier: Bases | None = None) -> None:
        """With `earlier`, its records serve, and the files are not read again."""
        self._stored = stored
        self.records: dict[bytes, State] = earlier.records if earlier else {}
        self.revisions: dict[bytes, tuple[State, State]] = earlier.revisions if earlier else {}
        """The host's two versions of each file that it changed during the run: see `revisions`."""
        self._length: int = earlier._length if earlier else 0
        self._unsaved: list[bytes] = []
        self._has_unsaved_revisions = False
        self._copies: int | None = None
        self._children: dict[bytes, list[bytes]] | None = earlier._children if earlier else None
        if earlier is None:
            self._load()

    def _load(self) -> None:
        try:
            self.records, self._length = read(self._stored.fd)
            earlier, later = (read(self._stored.fd, name)[0] for name in REVISIONS)
        except ValueError as error:
            raise self._stored.damaged("list of bases", str(error)) from None
        self.revisions = {path: (earlier[path], later[path]) for path in later if path in earlier}

    def close(self) -> None:
        if self._copies is not None:
            os.close(self._copies)

    def of(self, path: bytes) -> State:
        if path in self.records:
            return self.records[path]
        above = paths.enclosing(path, self.records)
        return (implied_by(self.records[above]) if above else None) or state.UNPROVEN

    def children(self, directory: bytes) -> list[bytes]:
        """The recorded paths in `directory` at which the host had something, or may have had."""
        if self._children is None:
            self._children = {}
            for path, base in self.records.items():
                if base.kind != ABSENT and paths.is_normal(path) and path != paths.ROOT:
                    self._children.setdefault(paths.parent(path), []).append(path)
        return self._children.get(directory, [])

    def below(self, directory: bytes) -> Iterator[tuple[bytes, State]]:
        pending = list(self.children(directory))
        while pending:
            path = pending.pop()
            yield path, self.records[path]
            pending += self.children(path)

    def add(self, path: bytes, base: State) -> None:
        self.records[path] = base
        self._unsaved.append(path)
        self._children = None

    def add_revision(self, path: bytes, earlier: State, later: State) -> None:
        self.revisions[path] = (earlier, later)
        self._has_unsaved_revisions = True

    def is_undecided(self, path: bytes) -> bool:
        base = self.records.get(path)
        return base is not None and base.kind in (UNKNOWN, ABSENT) and path in self.revisions

    def forget_revisions(self) -> None:
        self.revisions.clear()
        self._has_unsaved_revisions = False
        for name in REVISIONS:
            dirfd.remove_tree(self._stored.fd, name)

    def save(self) -> None:
        if self._has_unsaved_revisions:
            for side, name in enumerate(REVISIONS):
                rows = encode((path, both[side]) for path, both in self.revisions.items())
                dirfd.replace_file(self._stored.fd, name, b"".join(rows))
            self._has_unsaved_revisions = False
        if not self._unsaved:
            return
        fd = os.open(FILE, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=self._stored.fd)
        with open(fd, "wb") as file:
            file.truncate(self._length)
            file.seek(self._length)
            file.writelines(encode((path, self.records[path]) for path in self._unsaved))
            file.flush()
            self._length = file.tell()
        self._unsaved.clear()

    def keep_only(self, wanted: set[bytes]) -> None:
        """Drop the records of paths that left the tree, such as temporary files."""
        listed = {path for path in wanted if path in self.records and self.records[path].rest}
        stale = [
            path
            for path in self.records
            if path not in wanted and not paths.enclosing(path, listed)
        ]
        if stale:
            self.remove(stale)

    def remove(self, stale: list[bytes]) -> None:
        for path in stale:
            del self.records[path]
            self._has_unsaved_revisions |= self.revisions.pop(path, None) is not None
        write(self._stored.fd, FILE, self.records)
        self._length = os.stat(FILE, dir_fd=self._stored.fd).st_size
        self._unsaved.clear()
        self._children = None

    def _copies_file(self) -> int:
        if self._copies is None:
            flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            self._copies = os.open(COPIES, flags, 0o600, dir_fd=self._stored.fd)
        return self._copies

    def with_copy(self, path: bytes, base: State, content: bytes) -> State:
        """For a small text file. A copy of an agent's login would travel with the workspace."""
        if len(content) > MAX_COPIED or b"\0" in content or directories.is_login(path):
            return base
        fd = self._copies_file()
        offset = os.lseek(fd, 0, os.SEEK_END)
        dirfd.write_all(fd, content)
        return base._replace(copy=offset)

    def content(self, path: bytes, base: State) -> bytes | None:
        """The copy of a small text file, if there is one and it is intact."""
        if not (0 <= base.copy < 1 << 62 and 0 <= base.size <= MAX_COPIED):
            return None
        content = os.pread(self._copies_file(), base.size, base.copy)
        return content if state.hash_content(path, content) == base.digest else None
