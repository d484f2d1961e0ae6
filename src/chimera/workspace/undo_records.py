"""The undo records of a workspace: `undo` is the last apply's, and `earlier/N` those before it."""

from __future__ import annotations

import os
from contextlib import suppress

from chimera import paths, text
from chimera.linux import dirfd
from chimera.linux.dirfd import DirCache
from chimera.workspace import bases, renames, state, store
from chimera.workspace.apply import retire
from chimera.workspace.apply.journal import KEPT, OLD, Journal
from chimera.workspace.state import ABSENT, DIRECTORY
from chimera.workspace.store import EARLIER, UNDO, WorkspaceDir

MAX_RECORDS = 16


def newest_first(stored: WorkspaceDir) -> list[bytes]:
    """Their directories, from the workspace's."""
    earlier = [b"%s/%d" % (EARLIER, number) for number in reversed(_numbers(stored))]
    return [UNDO, *earlier] if stored.has(UNDO) else earlier


def token(stored: WorkspaceDir, record: bytes = UNDO) -> bytes:
    """Empty if it is missing or damaged."""
    try:
        with DirCache(record, stored.fd) as directory:
            return text.encode(Journal.read(directory.at(paths.ROOT)).token)
    except (OSError, ValueError):
        return b""


def push(stored: WorkspaceDir) -> None:
    """Frees the name `undo`, and drops the oldest records."""
    numbers = _numbers(stored)
    if stored.has(UNDO):
        with suppress(FileExistsError):
            os.mkdir(EARLIER, 0o700, dir_fd=stored.fd)
        numbers.append(max(numbers, default=0) + 1)
        _rename(stored, UNDO, b"%s/%d" % (EARLIER, numbers[-1]))
    with DirCache(b".", stored.fd) as workspace:
        dropped = b"/%s/dropped" % EARLIER
        if numbers:
            dirfd.remove_tree(*workspace.locate(dropped))
        for number in numbers[: 1 - MAX_RECORDS]:
            renames.put(workspace, b"/%s/%d" % (EARLIER, number), dropped)
            dirfd.remove_tree(*workspace.locate(dropped))


def pop(stored: WorkspaceDir) -> None:
    """If the name `undo` is free, the newest of the earlier records gets it."""
    if not stored.has(UNDO) and (numbers := _numbers(stored)):
        _rename(stored, b"%s/%d" % (EARLIER, numbers[-1]), UNDO)


def verified(own: DirCache, phase: bytes) -> Journal:
    """The journal, if the record has all that going back needs. Raises ValueError if not."""
    try:
        directory = own.at(paths.ROOT)
        journal = Journal.read(directory)
        if phase == store.STAGING:
            return journal
        if not journal.token:
            raise ValueError("its journal is missing")
        for file in (retire.BEFORE, retire.AFTER):
            bases.read(directory, file)
        for part in (OLD, KEPT):
            if state.of(own.stat(part)).kind != DIRECTORY:
                raise ValueError(f"its directory {text.decode(part[1:])} is missing")
        if phase == UNDO:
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


def _numbers(stored: WorkspaceDir) -> list[int]:
    try:
        with DirCache(EARLIER, stored.fd) as directory:
            return sorted(int(name) for name in directory.names(paths.ROOT) if name.isdigit())
    except dirfd.MISSING:
        return []


def _rename(stored: WorkspaceDir, old: bytes, new: bytes) -> None:
    os.rename(old, new, src_dir_fd=stored.fd, dst_dir_fd=stored.fd)
