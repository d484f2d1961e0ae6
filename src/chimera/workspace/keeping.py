"""Looking after the collection: listing, removing, pruning, and carrying in and out."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from chimera import events, text
from chimera.errors import UsageError, WorkspaceError
from chimera.workspace import checkpoints, manifest, opened
from chimera.workspace.bases import Bases
from chimera.workspace.manifest import Manifest
from chimera.workspace.progress import Progress
from chimera.workspace.store import RESCUED, TREE, Store, Stored
from chimera.workspace.tree import Tree


class Row(NamedTuple):
    id: str
    created: float
    size: int
    in_use: bool
    manifest: Manifest | None
    problem: str | None = None


def _each(store: Store) -> Iterator[Stored]:
    for workspace_id in store.ids():
        try:
            stored = Stored(store, workspace_id)
        except FileNotFoundError:
            continue
        with stored:
            yield stored


def rows(store: Store) -> list[Row]:
    found = []
    for stored in _each(store):
        in_use = False
        try:
            in_use = not stored.try_lock()
            if in_use and not stored.has(manifest.FILE):
                continue  # still being made
            described, size = stored.manifest, stored.manifest.size
            if described.began:
                with Tree(stored, locked=False) as tree:
                    size = opened.tally(tree, Bases(stored), live=True)[1]
            found.append(Row(stored.id, described.created, size, in_use, described))
        except WorkspaceError as error:
            if os.path.isdir(stored.path):
                found.append(
                    Row(stored.id, os.fstat(stored.fd).st_mtime, 0, in_use, None, str(error))
                )
    return sorted(found, key=lambda row: row.created)


def remove(stored: Stored) -> None:
    stored.lock(to_remove=True)
    stored.store.refuse_read_only()
    stored.refuse_unfinished()
    try:
        stored.manifest  # noqa: B018  # Reading it lets its name be released.
    except WorkspaceError:
        pass
    with opened.explained(f"remove workspace {stored.id}"):
        stored.discard()


def prune(
    store: Store, *, everything: bool, older_than: float | None, dry_run: bool
) -> Iterator[str]:
    """Yields what goes. Without a wider rule, that is only what holds no change, in a checkpoint
    either.

    One that is in use, half applied, damaged or too new is always left.
    """
    if not dry_run:
        store.sweep()
    for stored in _each(store):
        try:
            if not stored.try_lock() or stored.unfinished():
                continue
            if _is_stillborn(stored):
                goes = True
            elif older_than is not None:
                goes = time.time() - _last_used(stored, stored.manifest) > older_than
            elif everything:
                goes = bool(stored.manifest)  # Reading it passes over one that is damaged.
            else:
                with opened.reading(stored) as it:
                    goes = not (it.live or it.changes.deltas or stored.has(RESCUED))
                goes = goes and not any(each.entries for each in checkpoints.listing(stored))
        except WorkspaceError:
            continue
        if goes:
            if not dry_run:
                remove(stored)
            yield stored.id


def _is_stillborn(stored: Stored) -> bool:
    """Its run was killed before it had a manifest. A newer one may just be waiting for its lock."""
    if stored.has(manifest.FILE) or time.time() - os.fstat(stored.fd).st_mtime < 1:
        return False
    return not (stored.has(TREE) and os.listdir(stored.path + b"/" + TREE))


def _last_used(stored: Stored, described: Manifest) -> float:
    try:
        return max(described.created, os.stat(events.FILE, dir_fd=stored.fd).st_mtime)
    except FileNotFoundError:
        return described.created


def export_file(stored: Stored, path: bytes, progress: Progress) -> None:
    from chimera.workspace.archive import packing, writer

    packed = packing.for_name(path)
    with opened.explained(f"write {text.show(path)}"):
        try:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise UsageError(
                f"{text.show(path)} exists; remove it, or choose another name"
            ) from None
        try:
            with open(fd, "wb") as file:
                with packed(file) as out:
                    writer.export(stored, out, progress)
                file.flush()
                os.fsync(fd)
        except BaseException:
            os.unlink(path)
            raise


def import_file(store: Store, path: bytes, name: str | None, progress: Progress) -> str:
    from chimera.workspace.archive import reader

    with opened.explained(f"read {text.show(path)}"), open(path, "rb") as file:
        return reader.import_(store, file, name, progress)
