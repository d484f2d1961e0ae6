"""Finds the project's files that both the tree and the host have, and notices the host's edits.

It is asked at every command of a warm sandbox, so where nothing has changed it costs one `lstat`
for each such file and directory. `workspace.unchanged` does the rest.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from typing import TYPE_CHECKING

from chimera import paths
from chimera.linux import dirfd
from chimera.linux.loop import Loop
from chimera.workspace import host_snapshot, pins, store
from chimera.workspace.host_snapshot import GENERATED
from chimera.workspace.store import WorkspaceDir

if TYPE_CHECKING:
    from chimera.workspace.bases import Bases

    _Version = tuple[int, int] | None

_INTERVAL = 0.2
# A check is followed by at least this many times its own length of rest.
_REST = 30
_MAX_PATHS = 2048
# File times come from a clock that lags by up to a tick, so a newer one may hide a second change.
_TICK_NS = 20_000_000
_UNSEEN = (0, 0)


class CopyRefresher:
    """Keeps copies that no guest has changed from hiding the host's later edits."""

    def __init__(
        self,
        loop: Loop,
        workspace: WorkspaceDir,
        snapshot: host_snapshot.HostSnapshot,
        refresh_view: Callable[[], object],
        bases: Callable[[], Bases] | None = None,
    ) -> None:
        """`bases` gives the records, if another part of the supervisor adds to them too."""
        self._loop, self._workspace, self._snapshot = loop, workspace, snapshot
        self._bases, self._refresh_view = bases, refresh_view
        project = workspace.manifest.project
        self._git_directory = host_snapshot.git_directory(project)
        self._directories: dict[bytes, int] = dict.fromkeys((project, self._git_directory), 0)
        """Each with the ctime that it had in the tree when it was listed."""
        self._versions: dict[bytes, _Version] = {}
        """Of each file and directory, the host's version that has been dealt with."""
        loop.after(_INTERVAL, self._repeat)

    def _repeat(self) -> None:
        started = time.thread_time()
        self.check()
        self._loop.after(max(_INTERVAL, _REST * (time.thread_time() - started)), self._repeat)

    def check(self, *, may_remove: bool = False) -> None:
        """`may_remove`: a command is about to start, so a copy may go if the host has no file."""
        pending = list(self._directories)
        for directory in pending:
            try:
                pending += self._list(directory)
            except OSError:
                continue
        versions = {path: _version(_lstat(path)) for path in self._versions}
        due = {path: now for path, now in versions.items() if now != self._versions[path]}
        if due:
            # A guest or the user was in the way, and the next check tries again.
            with suppress(OSError):
                self._refresh(due, may_remove=may_remove)

    def _list(self, directory: bytes) -> list[bytes]:
        """Returns the directories that are new. A symlink can mislead this, but not `_refresh`."""
        top, place = self._workspace.fd, store.TREE + directory
        ctime = os.lstat(place, dir_fd=top).st_ctime_ns
        if ctime == self._directories[directory]:
            return []
        self._directories[directory] = ctime if time.time_ns() - ctime > _TICK_NS else 0
        with dirfd.DirCache(place, top) as side:
            names = {b"index"} if directory == self._git_directory else set(side.names(paths.ROOT))
            if len(names) > 32:
                names &= {*os.listdir(directory), *(self._snapshot.names(directory) or ())}
            found = []
            for name in names - GENERATED - {b".git"}:
                path = paths.join(directory, name)
                if path in self._versions:
                    continue
                if len(self._versions) >= _MAX_PATHS:
                    break
                held, there = side.stat(b"/" + name), _lstat(path)
                if held and there and stat.S_ISDIR(held.st_mode) and stat.S_ISDIR(there.st_mode):
                    self._directories[path], self._versions[path] = 0, _UNSEEN
                    found.append(path)
                elif held and stat.S_ISREG(held.st_mode):
                    self._add_file(path, held, there)
        return found

    def _add_file(self, path: bytes, held: os.stat_result, there: os.stat_result | None) -> None:
        if there is None:
            if path in self._snapshot.originals:
                self._versions[path] = _UNSEEN
        elif paths.parent(path) == self._git_directory or there.st_size == held.st_size:
            self._versions[path] = _UNSEEN  # It gets its base now, while that can be proven.
        else:
            self._versions[path] = _version(there) if self._snapshot.is_old(there) else _UNSEEN

    def _refresh(self, due: dict[bytes, _Version], *, may_remove: bool) -> None:
        from chimera.workspace.bases import Bases, unchanged
        from chimera.workspace.bases.recorder import BaseRecorder
        from chimera.workspace.tree import Tree, substitutes

        hidden, has_changed = frozenset(self._workspace.manifest.hidden), False
        with (
            nullcontext(self._bases()) if self._bases else closing(Bases(self._workspace)) as bases,
            Tree(self._workspace, locked=False) as tree,
            pins.lower(self._workspace.fd) as host,
        ):
            recorder = BaseRecorder(tree, host, bases, self._snapshot, hidden)
            substituted = substitutes.announced(tree.workspace)
            for path, version in sorted(due.items(), reverse=True):
                try:
                    if path in substituted:
                        has_changed |= unchanged.refresh_marked_index(tree, host, bases, path)
                    elif tree.visibility.shows(path) and not paths.enclosing(path, hidden):
                        base = recorder.base_now(path)
                        has_changed |= unchanged.refresh(
                            tree, host, bases, path, base, may_remove=may_remove
                        )
                except BlockingIOError:
                    continue
                except OSError:
                    pass  # It stays as it is until the next run.
                if os.access(store.TREE + path, os.F_OK, dir_fd=tree.workspace):
                    self._versions[path] = version
                else:  # If it is copied up again, it is found again.
                    del self._versions[path]
                    self._directories.pop(path, None)
            if has_changed:
                self._refresh_view()
            bases.save()


def _lstat(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _version(status: os.stat_result | None) -> _Version:
    if status is None:
        return None
    return status.st_ino, 0 if stat.S_ISDIR(status.st_mode) else status.st_ctime_ns
