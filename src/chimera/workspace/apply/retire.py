"""Takes what was applied out of the tree, so that it no longer shadows the host; and back in."""

import os
import re
import stat
from collections.abc import Callable

from chimera import paths
from chimera.linux import dirfd
from chimera.workspace import bases, groups, state
from chimera.workspace.apply import repinning
from chimera.workspace.apply.journal import BASES_AFTER, BASES_BEFORE, KEPT, Journal
from chimera.workspace.changes import ADDED, REMOVED, Changes, Delta
from chimera.workspace.state import DIRECTORY, FILE, State
from chimera.workspace.tree import Tree, is_opaque, renames

_REFERENCE_OR_LOG = re.compile(rb"/(refs/.+|packed-refs|HEAD)\Z", re.DOTALL)


def plan(
    changes: Changes, taken: list[Delta], in_scope: Callable[[bytes], bool], journal: Journal
) -> dict[bytes, State]:
    """Fills in the journal, and returns the bases of what stays in the tree.

    Entries that were copied up but not changed go too, where they are `in_scope`.
    """
    done = {delta.path: delta for delta in taken}
    pending = {delta.path: delta for delta in changes.deltas if delta.path not in done}
    staying = {*pending, *(path for path in changes.unchanged if not in_scope(path))}
    for names in changes.links.values():
        if not pending.keys().isdisjoint(names):
            staying.update(name for name in names if name in changes.unchanged)
    for path in list(staying):
        while (path := paths.parent(path)) not in staying:
            staying.add(path)
    staying.add(paths.ROOT)

    unmade = {path for path, delta in pending.items() if delta.kind == ADDED}
    opened = (changes.covering & staying) - unmade
    journal.opened = sorted(opened)
    journal.whiteouts = [
        delta.path
        for delta in changes.deltas
        if delta.kind == REMOVED
        and paths.parent(delta.path) in opened
        and not changes.tree.stat(delta.path)
    ]
    journal.sealed = sorted(p for p in changes.covering - opened if paths.parent(p) in opened)
    every = {*(delta.path for delta in changes.deltas), *changes.unchanged}
    journal.retired = sorted(p for p in every - staying if paths.parent(p) in staying)
    for path, mode in changes.read_only.items():
        if path not in staying and (status := changes.tree.stat(path)):
            journal.read_only.append((path, status.st_ino, mode))

    records = {}
    for path in sorted(staying & every):
        if path in done:  # a directory that still holds other changes
            base = state.examined(changes.tree, path, done[path].new)
        else:
            base = pending[path].base if path in pending else changes.unchanged[path]
        records[path] = base._replace(rest="") if path in opened else base
        if path in pending and pending[path].new.kind != DIRECTORY:
            records.update(changes.bases.below(path))
    return records


def retire(tree: Tree, phase: dirfd.DirCache, workspace: int, journal: Journal) -> None:
    for path in journal.whiteouts:
        if not tree.stat(path):
            tree.white_out(path)
    for directory in journal.sealed:
        if tree.stat(directory):
            tree.set_opaque(directory, True)
    for directory in journal.opened:
        tree.set_opaque(directory, False)
    tree.restore_modes()
    for index, path in enumerate(journal.retired):
        if tree.stat(path):
            tree.writable(paths.parent(path))
            renames.move(tree, path, phase, b"%s/%d" % (KEPT, index))
    tree.forget()
    tree.restore_modes()
    if phase.stat(b"/" + BASES_AFTER):
        os.rename(BASES_AFTER, bases.FILE, src_dir_fd=phase.at(paths.ROOT), dst_dir_fd=workspace)


def reinstate(tree: Tree, phase: dirfd.DirCache, workspace: int, journal: Journal) -> None:
    """What the guest has done since the apply stays on top.

    A portable tree has no opaque directory, so there one that the guest has made again does not
    hide what comes back.
    """
    repinning.restore(phase.at(paths.ROOT), workspace)
    for index, path in enumerate(journal.retired):
        kept = b"%s/%d" % (KEPT, index)
        above = tree.stat(paths.parent(path))
        if phase.stat(kept) and above and not tree.replaced(paths.parent(path)):
            _merge(phase, kept, tree, path)
    tree.forget()
    for path, inode, mode in sorted(journal.read_only, reverse=True):
        if (status := tree.stat(path)) and status.st_ino == inode and tree.mode(status) != mode:
            tree.chmod(path, mode)
    tree.restore_modes()
    if phase.stat(b"/" + BASES_AFTER) or not phase.stat(b"/" + BASES_BEFORE):
        return
    swapped = {entry.path for entry in journal.entries}
    since, _ = bases.read(workspace)
    records = {path: base for path, base in since.items() if not paths.enclosing(path, swapped)}
    retired = set(journal.retired)
    for path, base in bases.read(phase.at(paths.ROOT), BASES_BEFORE)[0].items():
        later = records.get(path)
        if later and later.kind == base.kind == FILE and not _was_moved_by_git(path, retired):
            continue  # The apply left this file alone, and the guest has met it anew.
        records[path] = base._replace(rest=later.rest) if later and later.rest else base
    bases.write(workspace, bases.FILE, records)


def _was_moved_by_git(path: bytes, retired: set[bytes]) -> bool:
    """A reference is applied without a swap. Its later base would count the commits as arrived."""
    is_reference = _REFERENCE_OR_LOG.search(path) and groups.repository(path)
    return bool(is_reference and paths.enclosing(path, retired))


def _merge(phase: dirfd.DirCache, top: bytes, tree: Tree, into: bytes) -> None:
    pending = [(top, into)]
    while pending:
        kept, path = pending.pop()
        old, later = phase.stat(kept), tree.stat(path)
        assert old
        if later is None:
            tree.writable(paths.parent(path))
            renames.move(phase, kept, tree, path)
        elif not stat.S_ISDIR(later.st_mode):
            continue
        elif not stat.S_ISDIR(old.st_mode):
            tree.set_opaque(path, True)
        elif not tree.is_opaque(path):
            phase.chmod(kept, 0o700)
            pending += [(paths.join(kept, n), paths.join(path, n)) for n in phase.names(kept)]
            tree.set_opaque(path, is_opaque(phase, kept))
