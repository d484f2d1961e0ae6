"""Keeps a workspace's base records while its sandbox runs, and closes them afterwards."""

from __future__ import annotations

import os
import time

from chimera import paths
from chimera.linux import folders
from chimera.workspace import witness
from chimera.workspace.tree import Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from chimera.supervisor.loop import Loop
    from chimera.workspace.changes import Delta
    from chimera.workspace.progress import Progress
    from chimera.workspace.store import Stored

_FIRST_SWEEP = 1.0
# A sweep is followed by this many times its own length of rest.
_REST = 30


class Books:
    def __init__(self, loop: Loop, workspace: Stored) -> None:
        self._loop, self._workspace = loop, workspace
        manifest = workspace.manifest
        self._witness = witness.Witness(manifest.began)
        others = [manifest.cwd, manifest.home, os.path.realpath(b"/tmp")]
        git_folder = witness.git_folder(manifest.project)
        others += [] if paths.within(git_folder, manifest.project) else [git_folder]
        self._witness.anchor([manifest.project, *others])
        loop.chore(self._witness.survey(manifest.project, others))
        loop.after(_FIRST_SWEEP, lambda: loop.chore(self._witness.save(workspace.fd)))
        loop.after(_FIRST_SWEEP, lambda: loop.chore(self._sweep()))

    def _sweep(self) -> Iterator[object]:
        """The sooner a base is recorded, the less likely the user has edited the file meanwhile."""
        from chimera.workspace.opened import Opened
        from chimera.workspace.progress import SILENT
        from chimera.workspace.recorder import Recorder

        started = time.thread_time()
        try:
            with Opened(self._workspace, SILENT, live=True) as it:
                recorder = Recorder(it.tree, it.host, it.bases, self._witness, it.hidden)
                try:
                    yield from recorder.record(live=True, brief=True)
                finally:
                    it.bases.save()
        finally:
            rest = max(_FIRST_SWEEP, _REST * (time.thread_time() - started))
            self._loop.after(rest, lambda: self._loop.chore(self._sweep()))

    def close(self) -> None:
        self._witness.close()

    def settle(self, progress: Progress, *, summarise: bool) -> list[Delta]:
        """Call when every guest has ended. With `summarise`, returns the changes."""
        workspace = self._workspace
        with Tree(workspace) as tree:
            untouched = not tree.names(paths.ROOT)
        if untouched and not workspace.has(b"bases.jsonl"):
            folders.remove_tree(workspace.fd, witness.FILE)
            workspace.save(workspace.manifest._replace(began=0, entries=0, size=0))
            return []
        from chimera.workspace.opened import Opened

        with Opened(workspace, progress) as opened:
            opened.settle(self._witness)
            return opened.changes.deltas if summarise else []
