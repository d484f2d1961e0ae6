"""A walk through the tree that pairs each entry with its base."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from chimera import paths
from chimera.linux import dirfd
from chimera.workspace import state
from chimera.workspace.bases import Bases, implied_by
from chimera.workspace.state import DIRECTORY, State
from chimera.workspace.tree import Tree, substitutes


class WalkEntry(NamedTuple):
    """An entry of the tree, with its base."""

    path: bytes
    new: State
    base: State | None
    """None if it has not been recorded yet."""
    covers: bool
    """Whether it hides all that the host has below this path."""
    status: os.stat_result


def walk(tree: Tree, bases: Bases, *, live: bool = False) -> Iterator[WalkEntry]:
    """Directories come before what they hold. A base added meanwhile counts for what follows.

    With `live` a sandbox is at work in the tree, and what vanishes or is closed is passed over.
    """
    passed_over = (*dirfd.MISSING, PermissionError) if live else ()
    pending: list[tuple[bytes, State | None, bool]] = [(paths.ROOT, None, False)]
    records = bases.records
    not_the_guests = substitutes.untouched(tree)
    while pending:
        directory, base, covered = pending.pop()
        base = records.get(directory, base)
        implied = implied_by(base) if base else None
        prefix = paths.join(directory, b"")
        try:
            names = tree.names(directory)
        except passed_over:
            continue
        for name in names:
            path = prefix + name
            if path in not_the_guests:
                continue
            try:
                status = tree.stat_in(tree.at(directory), name)
                new = state.in_tree(tree, status)
                covers = new.kind != DIRECTORY or covered or tree.is_opaque(path)
            except passed_over:
                continue
            except PermissionError:
                if _only_stands_in(tree, path):
                    continue
                raise
            yield tuple.__new__(WalkEntry, (path, new, records.get(path, implied), covers, status))
            if new.kind == DIRECTORY:
                pending.append((path, implied, covers))


def _only_stands_in(tree: Tree, path: bytes) -> bool:
    """For another user's closed directory. A run that was killed leaves those, with nothing
    inside."""
    held = tree.stat(path)
    if held is None or held.st_mode & 0o600 or not os.path.isdir(path):
        return False
    granted = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(path, right))
    if os.lstat(path).st_uid == os.geteuid() or held.st_mode >> 6 & 0o7 != granted:
        return False
    from chimera.linux import unreadable

    # The guest owns it, so it may have opened it, written there, and put mode and times back.
    return unreadable.is_known_empty(*tree.locate(path))
