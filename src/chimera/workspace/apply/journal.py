"""What an apply writes down before it touches the host: enough to finish it or take it back.

The journal lies in a directory of the workspace whose name is the phase (see `store.PHASES`), so
one rename moves the whole apply on. Each step of each phase can be done twice.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chimera import jsontext, paths, text
from chimera.linux import dirfd
from chimera.linux.dirfd import DirCache
from chimera.workspace import bases, state, store, undo_records
from chimera.workspace.apply.steps import JournaledStep
from chimera.workspace.git import update
from chimera.workspace.state import ABSENT, DIRECTORY, NOTHING, State

FILE = undo_records.JOURNAL
BASES_BEFORE, BASES_AFTER = b"bases.before", b"bases.after"
OLD = b"/old"
"""What the host had, by the number of its swap."""
KEPT = b"/kept"
"""What left the tree, by its number in `retired`."""
_LISTS = ("whiteouts", "sealed", "opened", "retired")
_WRONG = "a line has the wrong form"


class SwapRecord(NamedTuple):
    """One swap."""

    path: bytes
    old: State
    staged: list[tuple[bytes, State]]
    """What was made for it, each by its path below `path`. Empty for a removal."""


class DirectoryRecord(NamedTuple):
    """A host directory whose mode, owner or xattrs the apply changes."""

    path: bytes
    old: State
    new: State
    xattrs: dict[str, tuple[str | None, str | None]]
    """The old and the new value, in hex."""

    def has_own_mode(self, now: State) -> bool:
        """Whether its mode is one that the apply found or gave, and so no edit of the user's."""
        old, new = self.old.mode, self.new.mode
        return now.kind == DIRECTORY and now.mode in (old, new, old | 0o700, new | 0o700)


class Touch(NamedTuple):
    """A host file of which only the time changes."""

    path: bytes
    size: int
    old: int
    new: int


@dataclass
class Journal:
    """All that one apply does to the host and to the tree."""

    token: str
    began: int = 0
    since: int = 0
    """The manifest's, before the apply."""
    entries: list[SwapRecord] = field(default_factory=list)
    directories: list[DirectoryRecord] = field(default_factory=list)
    whiteouts: list[bytes] = field(default_factory=list)
    """Deletions that an opaque directory implied, which need whiteouts once it is not."""
    sealed: list[bytes] = field(default_factory=list)
    """Directories that hid the host's through an opaque one above, and must now do so
    themselves."""
    opened: list[bytes] = field(default_factory=list)
    retired: list[bytes] = field(default_factory=list)
    read_only: list[tuple[bytes, int, int]] = field(default_factory=list)
    """Path, inode and mode of the tree's directories that must be made writable to be moved."""
    steps: list[JournaledStep] = field(default_factory=list)
    touches: list[Touch] = field(default_factory=list)
    parents: dict[bytes, int] = field(default_factory=dict)
    """The inodes of the host's directories that get spare names."""

    def spare(self, index: int, target: bytes) -> bytes:
        """Beside the target: first the new version, and after the swap the old one."""
        directory = target.rpartition(b"/")[0]
        return b"%s/.chimera-%s-%d" % (directory, self.token.encode(), index)

    def write(self, directory: int) -> None:
        dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with open(
            os.open(FILE + b".new", flags, 0o600, dir_fd=directory), "w", encoding="ascii"
        ) as file:
            file.write(dumps(["apply", self.token, self.began, self.since]) + "\n")
            for path, old, staged in self.entries:
                made = [(text.decode(inner), new[:10]) for inner, new in staged]
                file.write(dumps(["swap", text.decode(path), old[:8], made]) + "\n")
            for path, *rest in self.directories:
                file.write(dumps(["folder", text.decode(path), *rest]) + "\n")
            for path, inode, mode in self.read_only:
                file.write(dumps(["read_only", text.decode(path), inode, mode]) + "\n")
            for path, size, was, mtime in self.touches:
                file.write(dumps(["touch", text.decode(path), size, was, mtime]) + "\n")
            for path, inode in self.parents.items():
                file.write(dumps(["parent", text.decode(path), inode]) + "\n")
            for step in self.steps:
                file.write(dumps(["step", step.kind, step.record()]) + "\n")
            for kind in _LISTS:
                file.write(dumps([kind, list(map(text.decode, getattr(self, kind)))]) + "\n")
            file.flush()
            os.fsync(file.fileno())
        os.rename(FILE + b".new", FILE, src_dir_fd=directory, dst_dir_fd=directory)
        dirfd.sync_directory(directory)

    @staticmethod
    def read(directory: int) -> "Journal":
        """Raises ValueError if it is damaged. One that was never written is empty."""
        journal = Journal("")
        try:
            fd = os.open(FILE, dirfd.READ, dir_fd=directory)
        except FileNotFoundError:
            return journal
        line = b""
        with open(fd, "rb") as file:
            try:
                for line in file:
                    journal._take(*jsontext.loads(line))
            except (TypeError, RecursionError):
                raise ValueError(_WRONG) from None
        if not journal.token:
            raise ValueError("its first line is missing")
        if jsontext.loads(line)[0] != _LISTS[-1]:
            raise ValueError("its last line is missing")
        return journal

    def _take(self, *row: Any) -> None:
        """An undo acts on the host by these values, so none is taken on trust."""
        match row:
            case ["apply", str(token), began, since] if token.isascii() and token.isalnum():
                self.token, self.began, self.since = token, _number(began), _number(since)
            case ["read_only", path, inode, mode]:
                self.read_only.append((_path(path), _number(inode), _number(mode)))
            case ["swap", path, old, list(made)]:
                staged = [(_path(inner) if inner else b"", _state(new)) for inner, new in made]
                self.entries.append(SwapRecord(_path(path), _state(old), staged))
            case ["folder", path, old, new, dict(xattrs)]:
                values = {name: (_hex(was), _hex(now)) for name, (was, now) in xattrs.items()}
                self.directories.append(
                    DirectoryRecord(_path(path), _state(old), _state(new), values)
                )
            case ["touch", path, size, old, new]:
                self.touches.append(Touch(_path(path), *map(_number, (size, old, new))))
            case ["parent", path, inode]:
                self.parents[_path(path)] = _number(inode)
            case ["step", str(kind), dict(record)]:
                self.steps.append(_load_step(kind, record))
            case [kind, list(listed)] if kind in _LISTS:
                getattr(self, kind).extend(map(_path, listed))
            case _:
                raise ValueError(_WRONG)


def step_directory(number: int) -> bytes:
    return b"/step-%d" % number


def _load_step(kind: str, record: dict[str, Any]) -> JournaledStep:
    if kind == update.RepositoryUpdate.kind:
        with suppress(KeyError, TypeError):
            return update.load(record)
    raise ValueError("a step has the wrong form")


def _number(value: Any) -> int:
    if type(value) is not int:
        raise ValueError(_WRONG)
    return value


def _hex(value: Any) -> str | None:
    return None if value is None else bytes.fromhex(value).hex()


def _path(value: Any) -> bytes:
    if not isinstance(value, str) or not paths.is_normal(path := text.encode(value)):
        raise ValueError(_WRONG)
    return path


def _state(fields: Any) -> State:
    found = State(*fields)
    if list(map(type, found)) != list(map(type, NOTHING)):
        raise ValueError(_WRONG)
    return found


def read_verified(own: DirCache, phase: bytes) -> Journal:
    """The journal, if the record has all that going back needs. Raises ValueError if not."""
    try:
        directory = own.at(paths.ROOT)
        journal = Journal.read(directory)
        if phase == store.STAGING:
            return journal
        if not journal.token:
            raise ValueError("its journal is missing")
        for file in (BASES_BEFORE, BASES_AFTER):
            bases.read(directory, file)
        for part in (OLD, KEPT):
            if state.of(own.stat(part)).kind != DIRECTORY:
                raise ValueError(f"its directory {text.decode(part[1:])} is missing")
        if phase == store.UNDO:
            _check_contents(own, journal)
    except OSError as error:
        raise ValueError(error.strerror) from None
    return journal


def _check_contents(own: DirCache, journal: Journal) -> None:
    numbers = {path: number for number, path in enumerate(journal.retired)}
    for index, entry in enumerate(journal.entries):
        old = state.of(own.stat(b"%s/%d" % (OLD, index)))
        if entry.old.kind != ABSENT and old.kind == ABSENT:
            raise ValueError(f"the old version of {text.show(entry.path)} is missing")
        top = paths.enclosing(entry.path, numbers) if entry.staged else None
        if top and not own.stat(b"%s/%d" % (KEPT, numbers[top])):
            raise ValueError(f"the workspace's version of {text.show(top)} is missing")
