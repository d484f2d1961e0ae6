"""Directories that are opened afresh for each request, so the way down to the first takes one
call."""

from __future__ import annotations

import os

from chimera import paths
from chimera.linux import calls, dirfd
from chimera.workspace.tree import Tree

_WORTH_A_LEAP = 3


class LeapingDirectories(dirfd.DirCache):
    def at(self, directory: bytes) -> int:
        if not self._open and directory.count(b"/") > _WORTH_A_LEAP:
            self._leap(paths.parent(directory))
        return super().at(directory)

    def _leap(self, directory: bytes) -> None:
        """Whatever is unusual is left to the walk, which can lend itself permissions."""
        try:
            fd = calls.openat2(self._root, directory[1:], dirfd.ANCHOR, calls.RESOLVE_NO_SYMLINKS)
        except OSError:
            return
        if os.fstat(fd).st_mode & 0o500 == 0o500:
            self._open[directory] = fd
        else:
            os.close(fd)


class LeapingTree(LeapingDirectories, Tree):
    pass
