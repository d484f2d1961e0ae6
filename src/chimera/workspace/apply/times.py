"""Gives what the guest wrote the time of the apply, in the order in which the guest wrote it.

So `make` rebuilds what the host built from an old version meanwhile, and nothing that the guest
built. A time from before the run or from the future was set on purpose, and stays.
"""

from __future__ import annotations

import os
import time
from collections.abc import Container

from chimera import paths
from chimera.linux.folders import Folders
from chimera.workspace import state
from chimera.workspace.apply.journal import Touch
from chimera.workspace.apply.steps import Piece, Swap
from chimera.workspace.opened import Opened
from chimera.workspace.review import scope
from chimera.workspace.state import FILE, State

_STEP = 1000
"""Nanoseconds between two times. A `float` of seconds still tells them apart."""
_CLOCK_LAG = 20 * 10**6
"""Files get their times from a clock that is up to one tick behind."""
_MAX_IMPORTED_AGE = 365 * 86400
"""An archive does not say when its run began."""


class Times:
    def __init__(self, opened: Opened, swaps: list[Swap], retired: Container[bytes]) -> None:
        its, now = opened.stored.manifest, time.time_ns()
        start = its.since - _CLOCK_LAG
        if its.since <= 1:
            start = int(its.created - _MAX_IMPORTED_AGE) * 10**9
        written = {
            piece.new.mtime
            for swap in swaps
            for piece in swap.pieces
            if start <= piece.new.mtime <= now and _is_written(piece, swap)
        }
        rewritten = _rewritten(opened, retired, min(written), now) if written else []
        order = sorted(written.union(mtime for _, _, mtime in rewritten))
        self._now = time.time_ns()
        first = self._now - len(order) * _STEP
        self.by_guest_time = {mtime: first + rank * _STEP for rank, mtime in enumerate(order)}
        self.touches = [
            Touch(path, base.size, base.mtime, self.by_guest_time[mtime])
            for path, base, mtime in rewritten
        ]

    def of(self, piece: Piece, swap: Swap) -> int | None:
        """None if it keeps its time."""
        if piece.merged is not None:
            return self._now  # It is newer than anything that was built from either side.
        return self.by_guest_time.get(piece.new.mtime) if _is_written(piece, swap) else None


def _is_written(piece: Piece, swap: Swap) -> bool:
    """A `chmod` or a new name for a host file is no write."""
    is_as_old = piece.new.kind == swap.old.kind == FILE and piece.new[2:4] == swap.old[2:4]
    return not (piece.twin or is_as_old)


def _rewritten(
    opened: Opened, retired: Container[bytes], start: int, end: int
) -> list[tuple[bytes, State, int]]:
    """Outputs that the guest built again with the same content, such as a stamp file."""
    places, found = scope.of(opened.stored.manifest), []
    for path, base in opened.changes.unchanged.items():
        if base.kind != FILE or not base.digest or not paths.enclosing(path, retired):
            continue
        if not places.in_project(path) or places.repository(path):
            continue
        mtime = state.of(opened.tree.stat(path)).mtime
        if start <= mtime <= end and mtime != base.mtime:
            if opened.changes.on_host(path)[:4] == base[:4]:
                found.append((path, base, mtime))
    return found


def set_time(host: Folders, path: bytes, mtime: int) -> None:
    folder, name = host.locate(path)
    os.utime(name, ns=(mtime, mtime), dir_fd=folder, follow_symlinks=False)


def touch(host: Folders, touches: list[Touch], *, forward: bool) -> None:
    """Passes over a file that the host has written since, or that has other names."""
    for path, size, old, new in touches:
        found, wanted = (old, new) if forward else (new, old)
        try:
            status = host.stat(path)
            if status and (status.st_size, status.st_mtime_ns, status.st_nlink) == (size, found, 1):
                set_time(host, path, wanted)
        except (PermissionError, FileNotFoundError):
            continue
