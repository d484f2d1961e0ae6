"""Tells what a build made from what people edit. What git ignores, or is binary, was built."""

import os
from collections import deque
from collections.abc import Collection, Container
from contextlib import suppress

from chimera.linux.dirfd import DirCache
from chimera.workspace import groups, linediff, state
from chimera.workspace.changes import Changes
from chimera.workspace.review import gitignore

MAX_SCANNED = 100_000
"""How many of the project's entries on the host are looked at, from the top down."""
_SAMPLE = 8000


def among(changes: Changes, side: DirCache, some: Collection[bytes]) -> set[bytes]:
    found = gitignore.ignored(changes, some) if some else set()
    return found | {path for path in some if path not in found and _is_binary(side, path)}


def _is_binary(side: DirCache, path: bytes) -> bool:
    with suppress(OSError):
        if state.of(side.stat(path)).kind == state.FILE:
            return not linediff.is_text(state.read_file(side, path, _SAMPLE))
    return False


def host_edits(
    changes: Changes, places: groups.ProjectPlaces, start: int, end: int, but: Container[bytes]
) -> list[int]:
    """The times, between these two, at which the host last wrote each source of the project."""
    written: dict[bytes, int] = {}
    pending, budget = deque([places.project]), MAX_SCANNED
    while pending and budget > 0:
        with suppress(OSError), os.scandir(pending.popleft()) as entries:
            for entry in entries:
                budget -= 1
                if entry.is_dir(follow_symlinks=False):
                    if places.group(entry.path) == groups.PROJECT:
                        pending.append(entry.path)
                    continue
                with suppress(FileNotFoundError):
                    mtime = entry.stat(follow_symlinks=False).st_mtime_ns
                    if start <= mtime <= end and not entry.name.startswith(b"."):
                        written[entry.path] = mtime
    asked = [path for path in written if path not in but and changes.on_host(path).size]
    built = among(changes, changes.host, asked)
    return [written[path] for path in asked if path not in built]
