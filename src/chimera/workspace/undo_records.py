"""The undo records of a workspace: `undo` is the last apply's, and `earlier/N` those before it."""

import os
from contextlib import suppress

from chimera import jsontext, paths
from chimera.linux import dirfd
from chimera.linux.dirfd import DirCache
from chimera.workspace.store import EARLIER, UNDO, WorkspaceDir
from chimera.workspace.tree import renames

MAX_RECORDS = 16
JOURNAL = b"journal.jsonl"
DETACHED = b"detached"
"""Marks an apply that the tree, since a rollback, has not been through."""


def newest_first(workspace: WorkspaceDir) -> list[bytes]:
    """Their directories, from the workspace's."""
    earlier = [b"%s/%d" % (EARLIER, number) for number in reversed(_numbers(workspace))]
    return [UNDO, *earlier] if workspace.has(UNDO) else earlier


def token(workspace: WorkspaceDir, record: bytes = UNDO) -> bytes:
    """What identifies the apply, from the first line of its journal. Empty if that is damaged."""
    with (
        suppress(OSError, ValueError),
        DirCache(record, workspace.fd) as directory,
        open(directory.open(b"/" + JOURNAL), "rb") as journal,
    ):
        match jsontext.loads(journal.readline()):
            case ["apply", str(found), *_] if found.isascii() and found.isalnum():
                return found.encode()
    return b""


def push(workspace: WorkspaceDir) -> None:
    """Frees the name `undo`, and drops the oldest records."""
    numbers = _numbers(workspace)
    if workspace.has(UNDO):
        with suppress(FileExistsError):
            os.mkdir(EARLIER, 0o700, dir_fd=workspace.fd)
        numbers.append(max(numbers, default=0) + 1)
        workspace.rename(UNDO, b"%s/%d" % (EARLIER, numbers[-1]))
    with DirCache(b".", workspace.fd) as top:
        dropped = b"/%s/dropped" % EARLIER
        if numbers:
            dirfd.remove_tree(*top.locate(dropped))
        for number in numbers[: 1 - MAX_RECORDS]:
            renames.put(top, b"/%s/%d" % (EARLIER, number), dropped)
            dirfd.remove_tree(*top.locate(dropped))


def pop(workspace: WorkspaceDir) -> None:
    """If the name `undo` is free, the newest of the earlier records gets it."""
    if not workspace.has(UNDO) and (numbers := _numbers(workspace)):
        workspace.rename(b"%s/%d" % (EARLIER, numbers[-1]), UNDO)


def _numbers(workspace: WorkspaceDir) -> list[int]:
    try:
        with DirCache(EARLIER, workspace.fd) as directory:
            return sorted(int(name) for name in directory.names(paths.ROOT) if name.isdigit())
    except dirfd.MISSING:
        return []
