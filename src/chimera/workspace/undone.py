"""Keeps what an undo takes off the host, for the checkpoints that were taken after its apply.

Their trees lack what was applied, since the guest saw that on the host. So a rollback to one does
to its copy what the undo did to the workspace.
"""

from __future__ import annotations

import os
from contextlib import suppress

from chimera import paths
from chimera.linux import folders
from chimera.linux.folders import Folders
from chimera.workspace import manifest, opened, pins, store
from chimera.workspace.apply import journal, retire
from chimera.workspace.bases import Bases
from chimera.workspace.copying import copy_tree
from chimera.workspace.progress import Progress
from chimera.workspace.store import Stored
from chimera.workspace.tree import Tree

_KEPT = journal.KEPT[1:]


def save(last: Stored, its: manifest.Manifest, saved: Stored, progress: Progress) -> None:
    """From the folder of the last apply to an empty one."""
    progress.begin("copying for the checkpoints")
    with Tree(last, described=its, top=_KEPT) as kept:
        _copy(kept, saved.fd, store.TREE, progress)
    _link_records(last, saved.fd)
    with Tree(saved, described=its) as tree:
        entries, size = opened.tally(tree, Bases(saved))
    its = its._replace(name=None, entries=entries, size=size)
    folders.replace_file(saved.fd, manifest.FILE, its.encode(), sync=True)


def put_back(saved: Stored, draft: Stored, progress: Progress) -> None:
    """Into a copy of a checkpoint."""
    its = draft.manifest
    its = its._replace(spelling=manifest.MIXED) if its.whiteout else its
    os.mkdir(store.UNDOING, 0o700, dir_fd=draft.fd)
    with Folders(store.UNDOING, draft.fd) as phase, Tree(draft, described=its) as tree:
        with Tree(saved) as kept:
            _copy(kept, phase.at(paths.ROOT), _KEPT, progress)
        _link_records(saved, phase.at(paths.ROOT))
        steps = journal.Journal.read(phase.at(paths.ROOT))
        steps.read_only = _read_only_copies(steps, phase)
        retire.reinstate(tree, phase, draft.fd, steps)
        entries, size = opened.tally(tree, Bases(draft))
    folders.remove_tree(draft.fd, store.UNDOING)
    since = min(filter(None, (steps.since, its.since)), default=0)
    draft.save(its._replace(entries=entries, size=size, since=since), sync=True)


def _copy(source: Tree, folder: int, name: bytes, progress: Progress) -> None:
    os.mkdir(name, 0o700, dir_fd=folder)
    with Folders(name, folder) as copy:
        copy_tree(source, paths.ROOT, copy, paths.ROOT, progress.tick)


def _link_records(source: Stored, folder: int) -> None:
    for name in filter(source.has, (journal.FILE, retire.BEFORE, pins.BEFORE, pins.AFTER)):
        os.link(name, name, src_dir_fd=source.fd, dst_dir_fd=folder)


def _read_only_copies(steps: journal.Journal, phase: Folders) -> list[tuple[bytes, int, int]]:
    """The journal knows these folders by their inodes."""
    numbers, found = {path: number for number, path in enumerate(steps.retired)}, []
    for path, _, mode in steps.read_only:
        if top := paths.enclosing(path, numbers):
            with suppress(PermissionError):
                if status := phase.stat(
                    b"%s/%d%s" % (journal.KEPT, numbers[top], path[len(top) :])
                ):
                    found.append((path, status.st_ino, mode))
    return found
