"""Keeps a workspace's base records while its sandbox runs, and closes them afterwards."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from chimera import paths
from chimera.linux import dirfd
from chimera.linux.loop import Loop
from chimera.supervisor.copies import CopyRefresher
from chimera.workspace import host_snapshot
from chimera.workspace.progress import Progress
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree

if TYPE_CHECKING:
    from chimera.workspace.bases import Bases
    from chimera.workspace.bases.recorder import BaseRecorder
    from chimera.workspace.changes import Delta

_FIRST_SWEEP = 1.0
# A short run pays for reading no more of the project than this many files.
_FIRST_ORIGINALS = 256
_SYNC_MANIFEST_AFTER = 0.25
# A sweep is followed by this many times its own length of rest.
_REST = 30
# Seconds. Most sandboxes with --rm are gone by then, and pay nothing.
_DEFERRED_SURVEY = 0.5


class BaseTracker:
    """Records what the host had at each path that guests change, as early as it can."""

    def __init__(
        self,
        loop: Loop,
        workspace: WorkspaceDir,
        refresh_view: Callable[[], object] = tuple,
        *,
        afresh: bool = False,
    ) -> None:
        """Call before the first command. `afresh`: what the host did until now is no conflict."""
        if afresh:
            workspace.save(workspace.manifest._replace(began=time.time_ns()))
        self._loop, self._workspace = loop, workspace
        self._bases: Bases | None = None
        self._observer: tuple[Tree, dirfd.DirCache, BaseRecorder] | None = None
        manifest = workspace.manifest
        self._snapshot = host_snapshot.HostSnapshot(manifest.began)
        others = [manifest.cwd, manifest.home, os.path.realpath(b"/tmp")]
        git_directory = host_snapshot.git_directory(manifest.project)
        others += [] if paths.within(git_directory, manifest.project) else [git_directory]
        self._snapshot.anchor([manifest.project, *others])
        with suppress(OSError):  # With less proof, apply reports more conflicts.
            # If the run is killed, no ctime can vouch for anchors in directories that are busy.
            list(self._snapshot.save(workspace.fd))
        loop.idle_task(self._snapshot.survey(manifest.project, others))
        reading = host_snapshot.read_originals(self._snapshot, manifest)
        loop.idle_task(itertools.islice(reading, _FIRST_ORIGINALS))
        loop.after(_FIRST_SWEEP, lambda: loop.idle_task(reading))
        self.copies = CopyRefresher(
            loop, workspace, self._snapshot, refresh_view, self._bases_so_far
        )
        loop.after(_FIRST_SWEEP, lambda: loop.idle_task(self._snapshot.save(workspace.fd)))
        loop.after(_FIRST_SWEEP, lambda: loop.idle_task(self._sweep()))
        loop.after(_SYNC_MANIFEST_AFTER, self._sync_manifest_soon)
        host_snapshot.pass_tick(workspace.fd, manifest.began)

    def _sync_manifest_soon(self) -> None:
        from chimera.workspace import durability

        durability.sync_manifest_soon(self._workspace)

    def _sweep(self) -> Iterator[object]:
        """The sooner a base is recorded, the less likely the user has edited the file meanwhile."""
        started = time.thread_time()
        try:
            with Tree(self._workspace, locked=False) as tree, dirfd.DirCache(paths.ROOT) as host:
                try:
                    yield from self._recorder(tree, host).record(live=True, brief=True)
                finally:
                    self._bases_so_far().save()
        finally:
            rest = max(_FIRST_SWEEP, _REST * (time.thread_time() - started))
            self._loop.after(rest, lambda: self._loop.idle_task(self._sweep()))

    def _bases_so_far(self) -> Bases:
        if self._bases is None:
            from chimera.workspace.bases import Bases

            self._bases = Bases(self._workspace)
        return self._bases

    def _recorder(self, tree: Tree, host: dirfd.DirCache) -> BaseRecorder:
        from chimera.workspace.bases.recorder import BaseRecorder

        hidden = frozenset(self._workspace.manifest.hidden)
        return BaseRecorder(tree, host, self._bases_so_far(), self._snapshot, hidden)

    def before_write(self, path: bytes, fate: str) -> None:
        """An engine is about to change a path that the tree does not hold yet."""
        if self._observer is None:
            from chimera.workspace import durability

            # An in-process guest's own `fsync` goes straight to the kernel.
            durability.sync_manifest(self._workspace)
            tree, host = Tree(self._workspace, locked=False), dirfd.DirCache(paths.ROOT)
            self._observer = (tree, host, self._recorder(tree, host))
        _, host, recorder = self._observer
        try:
            recorder.observe(path, fate)
        finally:
            host.forget()
        self._bases_so_far().save()

    def close(self) -> None:
        self._snapshot.close()
        if self._bases:
            self._bases.close()
        for side in self._observer[:2] if self._observer else ():
            side.close()

    def settle(self, progress: Progress, *, summarise: bool) -> list[Delta]:
        """Call when every guest has ended. With `summarise`, returns the changes."""
        workspace = self._workspace
        with Tree(workspace) as tree:
            untouched = not tree.names(paths.ROOT)
        if untouched and not workspace.has(b"bases.jsonl"):
            dirfd.remove_tree(workspace.fd, host_snapshot.FILE)
            workspace.save(workspace.manifest._replace(began=0, entries=0, size=0))
            return []
        return _settle(workspace, self._snapshot, progress, summarise=summarise)


class DeferredBaseTracker:
    """For a warm sandbox with --rm, which needs proven bases only if it is suspended for an apply.

    It surveys the host once there is a command, and records nothing until `settle`.
    """

    def __init__(
        self,
        loop: Loop,
        workspace: WorkspaceDir,
        refresh_view: Callable[[], object],
        has_commands: Callable[[], bool],
    ) -> None:
        self._loop, self._workspace, self._has_commands = loop, workspace, has_commands
        manifest = workspace.manifest
        self._snapshot = host_snapshot.HostSnapshot(manifest.began)
        self._snapshot.anchor([manifest.project, manifest.cwd, manifest.home])
        host_snapshot.pass_tick(workspace.fd, manifest.began)
        self.copies = CopyRefresher(loop, workspace, self._snapshot, refresh_view)
        loop.after(_DEFERRED_SURVEY, self._survey)

    def _survey(self) -> None:
        loop, snapshot, manifest = self._loop, self._snapshot, self._workspace.manifest
        if self._has_commands():
            loop.idle_task(snapshot.survey(manifest.project, [manifest.cwd, manifest.home]))
            loop.idle_task(host_snapshot.read_originals(snapshot, manifest))
            loop.idle_task(snapshot.save(self._workspace.fd))
        else:
            loop.after(_DEFERRED_SURVEY, self._survey)

    def before_write(self, path: bytes, fate: str) -> None:
        pass

    def settle(self, progress: Progress, *, summarise: bool) -> list[Delta]:
        return _settle(self._workspace, self._snapshot, progress, summarise=summarise)

    def close(self) -> None:
        self._snapshot.close()


def _settle(
    workspace: WorkspaceDir,
    snapshot: host_snapshot.HostSnapshot,
    progress: Progress,
    *,
    summarise: bool,
) -> list[Delta]:
    from chimera.workspace.view import WorkspaceView

    with WorkspaceView(workspace, progress) as view:
        view.settle(snapshot)
        return view.changes.deltas if summarise else []
