"""Lists, copies, removes and prunes workspaces."""

import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from chimera import events, paths, text
from chimera.errors import WorkspaceError
from chimera.linux import host
from chimera.linux.dirfd import DirCache
from chimera.workspace import bases, manifest, pins, rollback, store, trash, undo_records, view
from chimera.workspace.bases import Bases
from chimera.workspace.manifest import Manifest
from chimera.workspace.progress import Progress
from chimera.workspace.store import (
    FORCED,
    RESCUED,
    TREE,
    MissingWorkspaceError,
    Store,
    WorkspaceDir,
)
from chimera.workspace.tree import Tree
from chimera.workspace.tree.copying import copy_tree


def branch(source: store.WorkspaceDir, name: str | None, progress: Progress) -> store.WorkspaceDir:
    """The copy is returned open and locked. It has no apply to undo."""
    with view.locked(source, "copy", progress) as original:
        source.refuse_unfinished()
        with source.store.building() as copy:
            progress.begin("copying", source.manifest.entries)
            with DirCache(store.TREE, copy.fd) as tree:
                copy_tree(original.tree, paths.ROOT, tree, paths.ROOT, progress.tick)
            with DirCache(b".", source.fd) as old, DirCache(b".", copy.fd) as new:
                records = (bases.FILE, bases.COPIES, events.FILE, store.LINEAGE)
                for file in filter(source.has, records):
                    copy_tree(old, b"/" + file, new, b"/" + file, progress.tick)
            for file in (pins.FILE, pins.PENDING):
                pins.share(source.fd, copy.fd, file, file)
            copy.save(source.manifest._replace(created=time.time(), name=None, boot=host.boot_id()))
            copy.reveal(name)
    return copy


class WorkspaceRow(NamedTuple):
    """A workspace as a listing shows it. A damaged one has a `problem` and no manifest."""

    id: str
    created: float
    size: int
    in_use: bool
    manifest: Manifest | None
    problem: str | None = None


def _each(store: Store) -> Iterator[WorkspaceDir]:
    for workspace_id in store.ids():
        try:
            workspace = WorkspaceDir(store, workspace_id)
        except FileNotFoundError:
            continue
        with workspace:
            yield workspace


def rows(store: Store) -> list[WorkspaceRow]:
    found = []
    for workspace in _each(store):
        in_use = False
        try:
            in_use = not workspace.try_lock()
            if not in_use:
                rollback.finish(workspace)
            elif not workspace.has(manifest.FILE):
                continue  # still being made
            described, size = workspace.manifest, workspace.manifest.size
            if described.began:
                with Tree(workspace, locked=False) as tree:
                    size = view.tally(tree, Bases(workspace), live=True)[1]
            found.append(WorkspaceRow(workspace.id, described.created, size, in_use, described))
        except WorkspaceError as error:
            if os.path.isdir(workspace.path):
                modified = os.fstat(workspace.fd).st_mtime
                found.append(WorkspaceRow(workspace.id, modified, 0, in_use, None, str(error)))
    return sorted(found, key=lambda row: row.created)


def remove(workspace: WorkspaceDir, *, now: bool = False) -> bool:
    """Returns whether it went to the trash, as unapplied work does unless it is to go `now`."""
    is_trashed = _remove(workspace, now=now)
    trash.expire(workspace.store)
    return is_trashed


def _remove(workspace: WorkspaceDir, *, now: bool) -> bool:
    workspace.lock()
    workspace.store.refuse_read_only()
    is_damaged = _is_damaged(workspace)
    if not is_damaged:
        workspace.refuse_unfinished()
    if not now and not _never_started(workspace) and (is_damaged or _may_hold_work(workspace)):
        trash.put(workspace)
        return True
    with view.explained(f"remove workspace {workspace.id}"):
        workspace.discard()
    return False


def _is_damaged(workspace: WorkspaceDir) -> bool:
    """An interrupted apply whose records are damaged can be neither finished nor taken back."""
    from chimera.workspace.apply import journal  # It loads the git subsystem.

    try:
        workspace.manifest  # noqa: B018  # Reading it also lets its name be released.
        if phase := workspace.unfinished():
            with DirCache(phase, workspace.fd) as own:
                journal.read_verified(own, phase)
            bases.read(workspace.fd)
            return not workspace.has(TREE)
    except Exception:  # However it is damaged, it must be possible to remove it.
        return True
    return False


def _may_hold_work(workspace: WorkspaceDir) -> bool:
    try:
        return _holds_work(workspace)
    except Exception:  # However it is damaged, it must be possible to remove it.
        return True


def _holds_work(workspace: WorkspaceDir) -> bool:
    from chimera.workspace import checkpoints  # It loads the git subsystem; a listing does without.

    if workspace.has(RESCUED) or any(each.entries for each in checkpoints.listing(workspace)):
        return True
    if workspace.has(FORCED) and undo_records.newest_first(workspace):
        return True
    with view.reading(workspace) as opened:
        return bool(opened.live or opened.changes.deltas)


def remove_by_reference(store: Store, reference: str, *, now: bool) -> str | None:
    """Returns the id if it went to the trash. With `now`, it may be one that is in there."""
    try:
        workspace = store.open(reference)
    except MissingWorkspaceError:
        if not (found := trash.find(store, reference)):
            raise
        ids = text.some([entry.id for entry in found])
        if len(found) > 1:
            raise WorkspaceError(f"in the trash, {reference} could be {ids}; give the id") from None
        if not now:
            raise WorkspaceError(
                f"workspace {ids} is in the trash already; --now deletes it for good"
            ) from None
        trash.delete(store, found[0])
        return None
    with workspace:
        return workspace.id if remove(workspace, now=now) else None


class Pruned(NamedTuple):
    """A workspace that `prune` removes."""

    id: str
    is_trashed: bool


def prune(
    store: Store, *, everything: bool, older_than: float | None, dry_run: bool, now: bool = False
) -> Iterator[Pruned]:
    """Yields what goes. Without a wider rule, that is only what holds no change, in a checkpoint
    either.

    One that is in use, half applied, damaged or too new is always left.
    """
    if not dry_run:
        store.sweep()
        trash.expire(store)
    for workspace in _each(store):
        is_empty = False
        try:
            if not workspace.try_lock() or workspace.unfinished():
                continue
            if _never_started(workspace):
                goes = True
            elif older_than is not None:
                goes = time.time() - _last_used(workspace, workspace.manifest) > older_than
            elif everything:
                goes = bool(workspace.manifest)  # Reading it passes over one that is damaged.
            else:
                goes = is_empty = not _holds_work(workspace)
        except WorkspaceError:
            continue
        if goes:
            yield Pruned(workspace.id, not dry_run and _remove(workspace, now=now or is_empty))


def empty_trash(store: Store, *, dry_run: bool) -> Iterator[Pruned]:
    if not dry_run:
        trash.expire(store)
    for entry in trash.entries(store):
        if not dry_run:
            trash.delete(store, entry)
        yield Pruned(entry.id, False)


def _never_started(workspace: WorkspaceDir) -> bool:
    """Its run was killed before it had a manifest. A newer one may just be waiting for its lock."""
    if workspace.has(manifest.FILE) or time.time() - os.fstat(workspace.fd).st_mtime < 1:
        return False
    return not (workspace.has(TREE) and os.listdir(workspace.path + b"/" + TREE))


def _last_used(workspace: WorkspaceDir, described: Manifest) -> float:
    try:
        return max(described.created, os.stat(events.FILE, dir_fd=workspace.fd).st_mtime)
    except FileNotFoundError:
        return described.created
