"""Opens a workspace's contents, after finishing whatever a run or a crash has left undone.

There are two ways in: `reading` to look, and `locked` to change.
"""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import Self

from chimera import errors, paths
from chimera.errors import ChimeraError, UsageError, WorkspaceError
from chimera.linux import dirfd, host, mounts
from chimera.policy.options import Policy
from chimera.policy.visibility import hidden_paths
from chimera.workspace import host_snapshot, rollback, state, store
from chimera.workspace.bases import Bases
from chimera.workspace.bases.recorder import BaseRecorder
from chimera.workspace.bases.walk import walk
from chimera.workspace.changes import Changes
from chimera.workspace.host_snapshot import HostSnapshot
from chimera.workspace.progress import SILENT, Progress
from chimera.workspace.state import DIRECTORY, FILE
from chimera.workspace.tree import Tree, rename_journal, substitutes

_ROLLBACK_TIMEOUT = 5


class WorkspaceView:
    """A workspace's tree and base records, open beside the host, and the changes that they give.

    With `live`, as when another holds the lock, nothing is written.
    """

    def __init__(
        self, workspace: store.WorkspaceDir, progress: Progress, *, live: bool = False
    ) -> None:
        self.workspace, self.progress, self.live = workspace, progress, live
        self.hidden = frozenset(workspace.manifest.hidden)
        with ExitStack() as stack:
            self.tree = stack.enter_context(Tree(workspace, locked=not live))
            self.host = stack.enter_context(dirfd.DirCache(paths.ROOT))
            self.bases = stack.enter_context(closing(Bases(workspace)))
            self._stack = stack.pop_all()

    @classmethod
    def recovered(
        cls, workspace: store.WorkspaceDir, progress: Progress, *, live: bool = False
    ) -> Self:
        view = cls(workspace, progress, live=live)
        with ExitStack() as stack:
            stack.enter_context(view)
            view._protect_current_secrets()
            view._recover()
            stack.pop_all()
        return view

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @cached_property
    def changes(self) -> Changes:
        self.progress.begin("comparing", self.workspace.manifest.entries)
        return Changes(
            self.tree, self.host, self.bases, self.hidden, live=self.live, tick=self.progress.tick
        )

    def place(self, path: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> bytes:
        """A path that a user gave, as the tree names it. A last symlink means the link."""
        given = os.fsencode(path)
        if not given or b"\0" in given:
            raise UsageError("a path is empty or holds a NUL byte; is a shell variable unset?")
        place = paths.ROOT if given.startswith(b"/") else os.getcwdb()
        for name in given.split(b"/"):
            # Where the guest made a directory, the host's symlink no longer counts.
            if os.path.islink(place) and state.of(self.tree.stat(place)).kind != DIRECTORY:
                place = os.path.realpath(place)
            if name not in (b"", b"."):
                place = paths.parent(place) if name == b".." else paths.join(place, name)
        return place

    def _protect_current_secrets(self) -> None:
        """The workspace may come from elsewhere, and the host may have gained keys since."""
        # What patterns and places hid is in the manifest, and neither may stand in apply's way.
        described = self.workspace.manifest.policy
        policy = Policy(hide=described.hide, show=described.show, env=described.env)
        now = hidden_paths.find(policy, self.workspace.store.path, mounts.current())
        self.hidden = self.hidden.union(now.protected)

    def _recover(self) -> None:
        manifest = self.workspace.manifest
        same_boot = manifest.boot in ("", host.boot_id())
        if manifest.began:
            snapshot = HostSnapshot.load(self.workspace.fd, manifest.began, same_boot=same_boot)
            if self.live:
                recorder = BaseRecorder(self.tree, self.host, self.bases, snapshot, self.hidden)
                recorder.keeps_copies = False
                for _ in recorder.record(live=True):
                    pass
                recorder.decide()
            else:
                self.settle(snapshot, suspect=not same_boot)
        elif not same_boot and not self.live and not self.workspace.unfinished():
            lost = tally(self.tree, self.bases) != (manifest.entries, manifest.size)
            self.workspace.save(manifest._replace(boot="", suspect=manifest.suspect or lost))

    def settle(self, snapshot: HostSnapshot, *, suspect: bool = False) -> None:
        """Record the bases and the tally of a run whose processes have all ended."""
        for scratch in (store.WORK, store.DRAFTS):
            dirfd.remove_tree(self.workspace.fd, scratch)
        if not self.workspace.keeps_socket:
            dirfd.remove_tree(self.workspace.fd, store.CONTROL)
        rename_journal.recover(self.workspace, self.tree)
        substitutes.take_out(self.tree)
        self.progress.begin("recording changes")
        present, entries, size = set(), 0, 0
        recorder = BaseRecorder(self.tree, self.host, self.bases, snapshot, self.hidden)
        for entry in recorder.record():
            self.progress.tick()
            if entry.path in self.bases.records:
                present.add(entry.path)
            entries += 1
            size += entry.new.size if entry.new.kind == FILE else 0
        recorder.decide()
        self.bases.save()
        self.bases.forget_revisions()
        self.bases.keep_only(present)
        dirfd.remove_tree(self.workspace.fd, host_snapshot.FILE)
        manifest = self.workspace.manifest
        self.workspace.save(
            manifest._replace(
                began=0,
                since=manifest.since or manifest.began,
                entries=entries,
                size=size,
                suspect=suspect or manifest.suspect,
            )
        )


def tally(tree: Tree, bases: Bases, *, live: bool = False) -> tuple[int, int]:
    """How many entries the tree has, and how many bytes its files hold."""
    entries = size = 0
    for entry in walk(tree, bases, live=live):
        entries += 1
        size += entry.new.size if entry.new.kind == FILE else 0
    return entries, size


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn a failed system call into an error that a user can act on."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ChimeraError | BrokenPipeError):
            raise
        raise WorkspaceError(errors.explain(error, doing)) from error


@contextmanager
def reading(
    workspace: store.WorkspaceDir, progress: Progress = SILENT, *, exclusive: bool = False
) -> Iterator[WorkspaceView]:
    """Open a workspace to look at it: also while it is in use, unless this is `exclusive`."""
    if exclusive:
        workspace.lock(to_read=True)
    deadline = time.monotonic() + _ROLLBACK_TIMEOUT
    while (live := not workspace.try_lock()) and workspace.has(store.ROLLBACK):
        if time.monotonic() > deadline:
            break
        time.sleep(0.01)  # The tree is changing places.
    if not live:
        rollback.finish(workspace)
    with (
        explained(f"read workspace {workspace.id}"),
        _to_read(workspace, progress, live=live) as view,
    ):
        yield view


@contextmanager
def locked(
    workspace: store.WorkspaceDir, doing: str, progress: Progress = SILENT
) -> Iterator[WorkspaceView]:
    """Open a workspace to change it. `doing` is the verb for an error, such as `push`."""
    workspace.lock()
    rollback.finish(workspace)
    with (
        explained(f"{doing} workspace {workspace.id}"),
        WorkspaceView.recovered(workspace, progress) as view,
    ):
        yield view


def _to_read(
    workspace: store.WorkspaceDir, progress: Progress, *, live: bool = False
) -> WorkspaceView:
    """If the state directory is full or read-only, a run's bases are recorded in memory alone."""
    try:
        return WorkspaceView.recovered(workspace, progress, live=live)
    except OSError as error:
        is_stuck = error.errno in (errno.ENOSPC, errno.EDQUOT) or not workspace.is_writable()
        if live or not is_stuck or workspace.has(rename_journal.FILE):
            raise
    with ExitStack() as stack:
        view = stack.enter_context(WorkspaceView.recovered(workspace, progress, live=True))
        try:
            tally(view.tree, view.bases)  # No guest is at work, so nothing may be passed over.
        except PermissionError:
            raise WorkspaceError(
                f"workspace {workspace.id} has a directory that the guest closed, and opening that "
                "takes a write to the state directory; make it writable, or free some space"
            ) from None
        stack.pop_all()
    return view
