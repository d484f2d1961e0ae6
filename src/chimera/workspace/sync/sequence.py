"""A sync from start to end."""

import os
import time
from contextlib import closing

from chimera import paths
from chimera.errors import ConflictError
from chimera.linux import dirfd
from chimera.workspace import bases, checkpoints, groups, pins
from chimera.workspace.apply.execution import refusal
from chimera.workspace.git import listing
from chimera.workspace.git.command import GitError
from chimera.workspace.host_snapshot import HostSnapshot
from chimera.workspace.pins import Pin, pinning
from chimera.workspace.progress import Progress
from chimera.workspace.review import gitignore
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.sync import commits
from chimera.workspace.sync.files import FileMerge
from chimera.workspace.tree import Tree
from chimera.workspace.view import WorkspaceView, locked

_NEWER = b"pin.sync.json"
_NOTHING_DONE = "nothing was synced"


def run(workspace: WorkspaceDir, progress: Progress) -> list[bytes] | None:
    """Returns the files that were merged, or None if the workspace has no pin to renew."""
    with locked(workspace, "sync", progress) as view:
        workspace.refuse_unfinished()
        old, began = pins.of(workspace.fd), time.time_ns()
        if old is None:
            dirfd.remove_tree(workspace.fd, pins.PENDING)
            return None
        try:
            scope = pinning.scope_of(workspace)
            new = pinning.take(workspace, scope, workspace.fd, _NEWER, progress)
            if new.directory == old.directory:
                return []
            with checkpoints.replacing(view) as draft:
                pins.attach(new, draft.fd)
                merged, unresolved = _merge(view, old, new, draft)
                _record(view, new, draft, unresolved, began)
        finally:
            dirfd.remove_tree(workspace.fd, _NEWER)
            progress.end()
    return merged


def _merge(
    view: WorkspaceView, old: Pin, new: Pin, draft: WorkspaceDir
) -> tuple[list[bytes], set[bytes]]:
    """The files that were merged, and the ignored ones that both sides changed."""
    every = listing.guests(view, groups.places_for(view.workspace.manifest))
    guests = [guest for guest in every if old.holds(guest.repository.directory)]
    with Tree(draft) as tree, dirfd.DirCache(new.tree) as newer:
        files = FileMerge(view.changes, new, newer, tree)
        files.run({path for guest in guests for path in guest.deltas})
        ignored = gitignore.ignored(view.changes, files.conflicts) if files.conflicts else set()
        if found := {path: why for path, why in files.conflicts.items() if path not in ignored}:
            raise refusal(_NOTHING_DONE, found, "make the two sides agree there, and sync again")
        for guest in guests:
            try:
                commits.rebase(guest, old, new, tree)
            except GitError as error:
                where = {os.fsdecode(guest.repository.directory): str(error)}
                raise ConflictError(f"{_NOTHING_DONE}, since {error}", where) from None
    return files.merged, ignored


def _record(
    view: WorkspaceView, pin: Pin, draft: WorkspaceDir, unresolved: set[bytes], began: int
) -> None:
    """Takes the bases from the new pin. An unresolved change keeps its own."""
    records = {
        path: base
        for path, base in view.bases.records.items()
        if not pin.holds(path) or paths.enclosing(path, unresolved)
    }
    records.update({path: view.bases.of(path) for path in unresolved})
    bases.write(draft.fd, bases.FILE, records)
    # The records name places in the workspace's own file of copies.
    os.close(os.open(bases.COPIES, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=view.workspace.fd))
    os.link(bases.COPIES, bases.COPIES, src_dir_fd=view.workspace.fd, dst_dir_fd=draft.fd)
    draft.save(draft.manifest._replace(since=began))
    with WorkspaceView(draft, view.progress) as merged, closing(HostSnapshot(began)) as snapshot:
        merged.settle(snapshot)
