"""Gives what the guest wrote the time of the apply, in the order in which the guest wrote it.

So `make` rebuilds what the host built from an old version meanwhile, and not what the guest built.
But an output that was built without a later edit of the host's stays older than that edit. A time
from before the run or from the future was set on purpose, and stays.
"""

import os
import time
from collections.abc import Container

from chimera import paths
from chimera.linux.dirfd import DirCache
from chimera.workspace import groups, pins, state
from chimera.workspace.apply import outputs
from chimera.workspace.apply.journal import Touch
from chimera.workspace.apply.steps import NewEntry, Swap
from chimera.workspace.state import FILE
from chimera.workspace.view import WorkspaceView

_STEP = 1000
"""Nanoseconds between two times. A `float` of seconds still tells them apart."""
_CLOCK_LAG = 20 * 10**6
"""Files get their times from a clock that is up to one tick behind."""
_MAX_IMPORTED_AGE = 365 * 86400
"""An archive does not say when its run began."""
_FEW = 200


class NewTimes:
    """The modification times that one apply sets."""

    def __init__(self, view: WorkspaceView, swaps: list[Swap], retired: Container[bytes]) -> None:
        self._view, self._places = view, groups.places_for(view.workspace.manifest)
        manifest = view.workspace.manifest
        self._start, self._end = manifest.since, time.time_ns()
        if manifest.since <= 1:
            self._start = int(manifest.created - _MAX_IMPORTED_AGE) * 10**9
        pieces = [piece for swap in swaps for piece in swap.pieces if _is_written(piece, swap)]
        written = {
            piece.path: piece.new.mtime
            for piece in pieces
            if self._start - _CLOCK_LAG <= piece.new.mtime <= self._end and piece.merged is None
        }
        rewritten = self._rewritten(retired, min(written.values())) if written else {}
        outdated = self._outdated(written | rewritten if rewritten else written, swaps)
        order = sorted({*written.values(), *rewritten.values()})
        now = time.time_ns()
        ranked = {mtime: now - (len(order) - rank) * _STEP for rank, mtime in enumerate(order)}

        self.by_path = {path: outdated.get(path, ranked[mtime]) for path, mtime in written.items()}
        """For the pieces that do not keep their times."""
        # A merged file is newer than anything that was built from either side.
        self.by_path.update((piece.path, now) for piece in pieces if piece.merged is not None)
        bases = view.changes.unchanged
        self.touches = [
            Touch(path, bases[path].size, bases[path].mtime, ranked[mtime])
            for path, mtime in rewritten.items()
            if path not in outdated
        ]

    def _rewritten(self, retired: Container[bytes], start: int) -> dict[bytes, int]:
        """Outputs that the guest built again with the same content, such as a stamp file."""
        changes, found = self._view.changes, {}
        for path, base in changes.unchanged.items():
            if base.kind == FILE and base.digest and paths.enclosing(path, retired):
                mtime = state.of(changes.tree.stat(path)).mtime
                if start <= mtime <= self._end and mtime != base.mtime and self._is_work(path):
                    if changes.on_host(path)[:4] == base[:4]:
                        found[path] = mtime
        return found

    def _is_work(self, path: bytes) -> bool:
        return self._places.in_project(path) and not self._places.repository(path)

    def _outdated(self, written: dict[bytes, int], swaps: list[Swap]) -> dict[bytes, int]:
        """The outputs that may lack an edit of the host's, each with a time before that edit."""
        changes, work = self._view.changes, list(filter(self._is_work, written))
        # Whichever is cheaper comes first: looking at what is applied, or at the whole project.
        built = outputs.among(changes, changes.tree, work) if len(work) <= _FEW else None
        if built == set():
            return {}
        swapped = {swap.path for swap in swaps}
        edits = outputs.host_edits(changes, self._places, self._start, self._end, swapped)
        if not edits:
            return {}
        if built is None:
            built = outputs.among(changes, changes.tree, work)
        found = {path: written[path] for path in built}
        if self._view.workspace.has(pins.FILE):  # Its guest has seen none of them.
            before = min(edits) - _STEP
            return {path: min(mtime, before) for path, mtime in found.items()}
        last = max(edits)
        return {path: mtime for path, mtime in found.items() if mtime < last}


def _is_written(piece: NewEntry, swap: Swap) -> bool:
    """A `chmod` or a new name for a host file is no write."""
    is_as_old = piece.new.kind == swap.old.kind == FILE and piece.new[2:4] == swap.old[2:4]
    return piece.merged is not None or not (piece.twin or is_as_old)


def set_time(host: DirCache, path: bytes, mtime: int) -> None:
    directory, name = host.locate(path)
    os.utime(name, ns=(mtime, mtime), dir_fd=directory, follow_symlinks=False)


def touch(host: DirCache, touches: list[Touch], *, forward: bool) -> None:
    """Passes over a file that the host has written since, or that has other names."""
    for path, size, old, new in touches:
        found, wanted = (old, new) if forward else (new, old)
        try:
            status = host.stat(path)
            if status and (status.st_size, status.st_mtime_ns, status.st_nlink) == (size, found, 1):
                set_time(host, path, wanted)
        except (PermissionError, FileNotFoundError):
            continue
