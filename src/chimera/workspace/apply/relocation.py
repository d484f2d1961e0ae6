"""Finds the directories that the host has moved while an apply had spare names in them."""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from chimera import paths
from chimera.linux.dirfd import MISSING, DirCache

MAX_HELD = 128
MAX_SEARCHED = 50_000


class DirectoryTracker:
    """Asks the kernel about the directories that it holds open, and seeks others by inode."""

    def __init__(self, host: DirCache, inodes: dict[bytes, int]) -> None:
        """`inodes` is the journal's."""
        self._host, self._inodes = host, inodes
        self._held: dict[bytes, int] = {}
        self._not_found: set[bytes] = set()

    def close(self) -> None:
        for fd in self._held.values():
            os.close(fd)

    def watch(self, directories: Iterable[bytes]) -> None:
        for directory in directories:
            try:
                fd = self._host.at(directory)
            except (PermissionError, *MISSING):
                continue
            self._inodes[directory] = os.fstat(fd).st_ino
            if len(self._held) < MAX_HELD:
                self._held[directory] = os.dup(fd)

    def moved(self) -> dict[bytes, bytes]:
        """The present path of each directory that has another now."""
        self._host.forget()
        found, missing = {}, {}
        for directory, inode in self._inodes.items():
            if directory in self._not_found or self._is_at(directory, inode):
                continue
            if (fd := self._held.get(directory)) is None:
                missing[inode] = directory
                continue
            with suppress(OSError):
                if self._is_at(place := os.readlink(b"/proc/self/fd/%d" % fd), inode):
                    found[directory] = place
        if missing:
            found.update(_search(missing))
            self._not_found.update(set(missing.values()) - found.keys())
        return found

    def _is_at(self, path: bytes, inode: int) -> bool:
        try:
            status = self._host.stat(path)
        except PermissionError:
            return True  # The apply itself may have closed a directory above.
        return status is not None and status.st_ino == inode


def _search(wanted: dict[int, bytes]) -> dict[bytes, bytes]:
    """Outwards from where they were. A rename never leaves its file system."""
    starts = {above for directory in wanted.values() for above in paths.ancestors(directory)}
    nearest = {_nearest(directory) for directory in wanted.values()}
    devices = set()
    for directory in nearest:
        with suppress(OSError):
            devices.add(os.lstat(directory).st_dev)
    found: dict[bytes, bytes] = {}
    seen: set[bytes] = set()
    for start in sorted(starts, key=len, reverse=True):
        pending = deque([start])
        while pending and len(found) < len(wanted) and len(seen) < MAX_SEARCHED:
            directory = pending.popleft()
            if directory in seen:
                continue
            seen.add(directory)
            with suppress(OSError):
                status = os.lstat(directory)
                if status.st_dev not in devices:
                    continue
                if status.st_ino in wanted:
                    found[wanted[status.st_ino]] = directory
                with os.scandir(directory) as entries:
                    pending += [e.path for e in entries if e.is_dir(follow_symlinks=False)]
    return found


def _nearest(directory: bytes) -> bytes:
    while not os.path.isdir(directory := paths.parent(directory)):
        pass
    return directory
