"""A sync from start to end."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from chimera import paths
from chimera.errors import ConflictError
from chimera.linux import calls, folders, host
from chimera.workspace import bases, checkpoints, opened, pausing, pinning, pins, store
from chimera.workspace.apply.commands import refusal
from chimera.workspace.git import listing
from chimera.workspace.git.command import GitError
from chimera.workspace.opened import Opened
from chimera.workspace.pins import Pin
from chimera.workspace.progress import Progress
from chimera.workspace.review import ignoring, scope
from chimera.workspace.store import Stored
from chimera.workspace.sync import commits
from chimera.workspace.sync.files import FileMerge
from chimera.workspace.tree import Tree
from chimera.workspace.witness import Witness

_NEWER = b"pin.sync.json"
_NOTHING_DONE = "nothing was synced"


def run(stored: Stored, progress: Progress, say: Callable[[str], None]) -> list[bytes] | None:
    """Returns the files that were merged, or None if the workspace has no pin to renew."""
    if not any(map(stored.has, (pins.FILE, pins.PENDING))):
        return None
    with pausing.paused(stored, "sync", say), opened.locked(stored, "sync", progress) as it:
        stored.refuse_unfinished()
        old, began = pins.of(stored.fd), time.time_ns()
        if old is None:
            folders.remove_tree(stored.fd, pins.PENDING)
            return None
        try:
            new = pinning.take(stored, pinning.scope_of(stored), stored.fd, _NEWER, progress)
            if new.folder == old.folder:
                return []
            with _replacing(it) as draft:
                pins.attach(new, draft.fd)
                merged, unresolved = _merge(it, old, new, draft)
                _record(it, new, draft, unresolved, began)
        finally:
            folders.remove_tree(stored.fd, _NEWER)
            progress.end()
    return merged


@contextmanager
def _replacing(it: Opened) -> Iterator[Stored]:
    """Gives a copy of the workspace, which takes its place unless there is an error."""
    stored = it.stored
    its = stored.manifest._replace(name=None, boot=host.boot_id())
    checkpoints._copy(stored, stored, it.tree, its, checkpoints._applies(stored), it.progress)
    try:
        with checkpoints._Part(stored.store, stored.id, checkpoints._DRAFT) as draft:
            yield draft
        calls.syncfs(stored.fd)  # The old tree is about to go.
    except BaseException:
        checkpoints._clear_draft(stored)
        raise
    it.tree.give_back()
    checkpoints._rename(stored, checkpoints._DRAFT, store.ROLLBACK)
    folders.sync_folder(stored.fd)
    checkpoints.finish_rollback(stored)


def _merge(it: Opened, old: Pin, new: Pin, draft: Stored) -> tuple[list[bytes], set[bytes]]:
    """The files that were merged, and the ignored ones that both sides changed."""
    every = listing.guests(it, scope.of(it.stored.manifest))
    guests = [guest for guest in every if old.holds(guest.repository.folder)]
    with Tree(draft) as tree, folders.Folders(new.tree) as newer:
        files = FileMerge(it.changes, new, newer, tree)
        files.run({path for guest in guests for path in guest.deltas})
        ignored = ignoring.ignored(it.changes, files.conflicts) if files.conflicts else set()
        if found := {path: why for path, why in files.conflicts.items() if path not in ignored}:
            raise refusal(_NOTHING_DONE, found, "make the two sides agree there, and sync again")
        for guest in guests:
            try:
                commits.carry(guest, old, new, tree)
            except GitError as error:
                where = {os.fsdecode(guest.repository.folder): str(error)}
                raise ConflictError(f"{_NOTHING_DONE}, since {error}", where) from None
    return files.merged, ignored


def _record(it: Opened, pin: Pin, draft: Stored, unresolved: set[bytes], began: int) -> None:
    """Takes the bases from the new pin. An unresolved change keeps its own."""
    records = {
        path: base
        for path, base in it.bases.records.items()
        if not pin.holds(path) or paths.enclosing(path, unresolved)
    }
    records.update({path: it.bases.of(path) for path in unresolved})
    bases.write(draft.fd, bases.FILE, records)
    # The records name places in the workspace's own file of copies.
    os.close(os.open(bases.COPIES, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=it.stored.fd))
    os.link(bases.COPIES, bases.COPIES, src_dir_fd=it.stored.fd, dst_dir_fd=draft.fd)
    draft.save(draft.manifest._replace(since=began))
    with Opened(draft, it.progress) as merged, closing(Witness(began)) as witness:
        merged.settle(witness)
