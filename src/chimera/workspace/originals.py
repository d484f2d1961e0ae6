"""What the project's files held when a run began, kept in memory.

If the host edits one during the run, this shows what the edit was: see `revisions`.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from chimera import paths
from chimera.linux import folders
from chimera.workspace.tree import user_xattrs

if TYPE_CHECKING:
    from chimera.workspace.manifest import Manifest
    from chimera.workspace.witness import Witness

    Original: TypeAlias = tuple[os.stat_result, bytes | None, dict[str, bytes]]
    """A file's status, its content unless that was too large, and its user xattrs."""

MAX_FILES = 4096
MAX_FILE_SIZE = 256 << 10
MAX_TOTAL_SIZE = 8 << 20
GENERATED = frozenset((b"node_modules", b".venv", b"__pycache__", b".cache"))
_SQLITE_PAGE = 512


def read(witness: Witness, manifest: Manifest) -> Iterator[None]:
    """Fill `witness.originals` from the folders that it has listed. Yields after each file."""
    room, queue = MAX_TOTAL_SIZE, [manifest.project]
    hidden, visibility = frozenset(manifest.hidden), manifest.visibility
    with folders.Folders(paths.ROOT) as host:
        for folder in queue:
            in_use = _open_in_this_process()
            for name in witness.names(folder) or ():
                path = paths.join(folder, name)
                if name == b".git" or name in GENERATED:
                    continue
                if path in hidden or not visibility.shows(path):
                    continue
                try:
                    status = host.stat(path)
                    if status and stat.S_ISDIR(status.st_mode):
                        queue.append(path)
                    elif status and stat.S_ISREG(status.st_mode) and witness.is_old(status):
                        fits = status.st_size <= min(room, MAX_FILE_SIZE)
                        is_read = fits and not _may_be_locked(status, in_use)
                        found = _read(host, path, status) if is_read else (status, None, {})
                        witness.originals[path] = found
                        room -= len(found[1] or b"")
                except OSError:
                    continue
                if len(witness.originals) >= MAX_FILES:
                    return
                yield


def _read(host: folders.Folders, path: bytes, status: os.stat_result) -> Original:
    folder, name = host.locate(path)
    keeps_atime = os.O_NOATIME if status.st_uid == os.geteuid() else 0
    fd = os.open(name, folders.READ | keeps_atime, dir_fd=folder)
    try:
        content, xattrs = os.pread(fd, status.st_size + 1, 0), user_xattrs(fd)
        after = os.fstat(fd)
    finally:
        os.close(fd)
    is_same = os.path.samestat(after, status) and after.st_ctime_ns == status.st_ctime_ns
    return status, content if is_same and len(content) == status.st_size else None, xattrs


def _may_be_locked(status: os.stat_result, in_use: set[tuple[int, ...]]) -> bool:
    """Closing a file drops this process's locks on it, and this may be the user's own program."""
    may_be_database = "_sqlite3" in sys.modules and status.st_size % _SQLITE_PAGE == 0
    return may_be_database or status[1:3] in in_use


def _open_in_this_process() -> set[tuple[int, ...]]:
    found: set[tuple[int, ...]] = set()
    for number in os.listdir("/proc/self/fd"):
        try:
            found.add(os.fstat(int(number))[1:3])
        except OSError:
            continue
    return found
