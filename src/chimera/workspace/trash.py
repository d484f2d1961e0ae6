"""Removed workspaces that held unapplied work. Each can be restored for seven days.

An entry is the workspace's own directory, renamed to `trash/ID.TIME`. So going in and coming out
are each one rename, and the directory's lock still says who may change it.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from chimera import errors, text
from chimera.errors import UsageError, WorkspaceError
from chimera.linux import dirfd, host
from chimera.policy import options
from chimera.workspace import manifest
from chimera.workspace.manifest import Manifest
from chimera.workspace.store import Store, WorkspaceDir

DAYS = 7
_LIFETIME = DAYS * 86400


class TrashEntry(NamedTuple):
    """A workspace in the trash."""

    removed: float
    id: str
    path: bytes

    @property
    def expires(self) -> float:
        return self.removed + _LIFETIME

    def manifest(self) -> Manifest | None:
        """None if it is damaged, or too new."""
        try:
            return manifest.decode(host.read(self.path + b"/" + manifest.FILE))
        except (OSError, ValueError):
            return None


def put(workspace: WorkspaceDir) -> None:
    """The caller holds the lock."""
    store = workspace.store
    try:
        os.makedirs(store.trash, 0o700, exist_ok=True)
        os.rename(
            workspace.path, b"%s/%s.%d" % (store.trash, workspace.id.encode(), time.time_ns())
        )
    except OSError as error:
        raise WorkspaceError(
            errors.explain(
                OSError(error.errno, error.strerror), f"move workspace {workspace.id} to the trash"
            )
            + f"; `chimera workspace rm --now {workspace.id}` deletes it for good"
        ) from None
    workspace.release_name()


def _all(store: Store) -> list[TrashEntry]:
    try:
        names = os.listdir(store.trash)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise WorkspaceError(errors.explain(error, "read the trash")) from None
    found = []
    for name in names:
        workspace_id, _, when = name.partition(b".")
        if options.is_id(text.decode(workspace_id)) and when.isdigit():
            found.append(
                TrashEntry(int(when) / 1e9, workspace_id.decode(), store.trash + b"/" + name)
            )
    return sorted(found)


def entries(store: Store) -> list[TrashEntry]:
    """Those that can be restored, in the order of their removal."""
    return [entry for entry in _all(store) if entry.expires > time.time()]


def find(store: Store, reference: str) -> list[TrashEntry]:
    """By id, name or unique prefix of the id. Several may have had one name, one after another."""
    if not isinstance(reference, str) or not reference:
        raise UsageError("a workspace is given by its id or name, and this one is empty")
    held = entries(store)
    found = [entry for entry in held if entry.id == reference]
    found = found or [
        e for e in held if (described := e.manifest()) and described.name == reference
    ]
    if found:
        return found
    found = [entry for entry in held if entry.id.startswith(reference)]
    if len(found) > 1:
        ids = text.some([entry.id for entry in found])
        raise WorkspaceError(f"{reference} could be {ids}; give more of the id")
    return found


def latest(store: Store, reference: str) -> TrashEntry:
    """Of several that had one name, the one that was removed last."""
    if found := find(store, reference):
        return found[-1]
    raise WorkspaceError(
        f"the trash has no workspace {text.quote(reference)}; "
        f"`chimera workspace restore` lists those of the last {DAYS} days"
    )


@contextmanager
def _locked(entry: TrashEntry, doing: str) -> Iterator[None]:
    try:
        fd = os.open(entry.path, dirfd.LIST)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            os.close(fd)
    except FileNotFoundError:
        raise WorkspaceError(f"workspace {entry.id} has just left the trash") from None
    except OSError as error:
        raise WorkspaceError(errors.explain(error, f"{doing} workspace {entry.id}")) from None


def restore(store: Store, entry: TrashEntry) -> str | None:
    """Returns a warning if it could not get its name back."""
    store.prepare()
    described = entry.manifest()
    with _locked(entry, "restore"):
        os.rename(entry.path, store.path_of(entry.id))
    if not (described and described.name):
        return None
    with WorkspaceDir(store, entry.id) as workspace:
        if workspace.reclaim_name():
            return None
    return (
        f"the name {described.name} now belongs to workspace {store.holder(described.name)}, "
        f"so {entry.id} comes back without it"
    )


def delete(store: Store, entry: TrashEntry) -> None:
    """For good. It leaves the trash first, so that nobody can restore half of it."""
    with _locked(entry, "delete"):
        store.delete(entry.path, entry.id)


def expired(store: Store) -> list[TrashEntry]:
    return [entry for entry in _all(store) if entry.expires <= time.time()]


def expire(store: Store) -> None:
    """What cannot be deleted now must not stop the command that happened to come by."""
    with suppress(WorkspaceError):
        for entry in expired(store):
            with suppress(WorkspaceError):
                delete(store, entry)
