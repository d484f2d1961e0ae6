"""Puts a draft in the place of a workspace's tree and base records, for a rollback or a sync.

The draft is made aside, and is committed with one rename, to `rollback`. Each step after that can
be done twice, so whoever next opens the workspace finishes what a crash has left.
"""

import os
from contextlib import suppress

from chimera import errors, paths, text
from chimera.errors import WorkspaceError
from chimera.linux import dirfd, host
from chimera.linux.dirfd import DirCache
from chimera.workspace import bases, pins, undo_records
from chimera.workspace.store import CHECKPOINTS, ROLLBACK, TREE, WorkspaceDir
from chimera.workspace.tree import renames

DRAFT = CHECKPOINTS + b"/draft"
"""What is being made or removed."""
APPLIES = b"apply"
"""In a checkpoint: the tokens of the applies that its tree had been through, the last one first."""


class CheckpointDir(WorkspaceDir):
    """A directory in a workspace that has a manifest, a tree and base records of its own."""

    def __init__(self, workspace: WorkspaceDir, path: bytes) -> None:
        super().__init__(workspace.store, workspace.id, path)

    def applies(self) -> list[bytes]:
        return host.read(APPLIES, self.fd).split()

    def damaged(self, part: str, flaw: str) -> WorkspaceError:
        return WorkspaceError(
            f"the {part} of a checkpoint of workspace {self.id} is damaged "
            f"({text.escape(flaw)}); its files are in {text.show(self.path)}"
        )


def remove_draft(workspace: WorkspaceDir) -> None:
    with DirCache(b".", workspace.fd) as own:
        dirfd.remove_tree(*own.locate(b"/" + DRAFT))


def commit(workspace: WorkspaceDir) -> None:
    """Put the draft in place. The caller holds the lock."""
    workspace.rename(DRAFT, ROLLBACK)
    dirfd.sync_directory(workspace.fd)
    finish(workspace)


def finish(workspace: WorkspaceDir) -> None:
    """Put a committed draft in place, if there is one. The caller holds the lock."""
    if not workspace.has(ROLLBACK):
        return
    try:
        _move_into_place(workspace)
        remove_draft(workspace)
        workspace.rename(ROLLBACK, DRAFT)
        dirfd.sync_directory(workspace.fd)
        remove_draft(workspace)
    except OSError as error:
        doing = f"finish the rollback of workspace {workspace.id}"
        raise WorkspaceError(errors.explain(error, doing)) from error


def _move_into_place(workspace: WorkspaceDir) -> None:
    with (
        CheckpointDir(workspace, ROLLBACK) as ready,
        DirCache(b".", workspace.fd) as own,
        DirCache(b".", ready.fd) as new,
    ):
        then, tree = ready.manifest, b"/" + TREE
        if ready.has(TREE):
            if workspace.has(TREE):
                renames.move(own, tree, new, b"/old")
            renames.move(new, tree, own, tree)
        if ready.has(bases.FILE):
            os.rename(bases.FILE, bases.FILE, src_dir_fd=ready.fd, dst_dir_fd=workspace.fd)
        pins.share(ready.fd, workspace.fd)
        dirfd.remove_tree(workspace.fd, pins.PENDING)
        _detach_other_applies(workspace, ready.applies())
    # The policy, and what it hides, stay as they are today.
    restored = workspace.manifest._replace(
        whiteout_format=then.whiteout_format,
        since=then.since,
        entries=then.entries,
        size=then.size,
        suspect=then.suspect,
    )
    workspace.save(restored, sync=True)


def _detach_other_applies(workspace: WorkspaceDir, tokens: list[bytes]) -> None:
    """An undo must not give its base records to a tree that never went through that apply."""
    for record in undo_records.newest_first(workspace):
        with suppress(NotADirectoryError), DirCache(record, workspace.fd) as own:
            if undo_records.token(workspace, record) in tokens:
                dirfd.remove_tree(own.at(paths.ROOT), undo_records.DETACHED)
            else:
                dirfd.replace_file(own.at(paths.ROOT), undo_records.DETACHED, b"", sync=True)
