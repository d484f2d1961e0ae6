"""Makes a new hard link to a host file show the same inode number as its first name.

Linking copies the file up. In a user namespace overlayfs cannot trace a copy back to its origin,
so the new name shows the copy's number, while the old name keeps the host's for as long as its
lookup is cached. So the file is copied up first, and the cache is dropped. That slows every
other lookup down, so a program that links thousands of files gets it for only some of them.

The number from before the link is lost all the same. A local `git clone` insists on it, so there
the link is refused, and git copies instead.
"""

from __future__ import annotations

import errno
import stat
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera.engines.kernel import lookup
from chimera.linux import dirfd
from chimera.workspace.tree import Tree

if TYPE_CHECKING:
    from chimera.linux.notify import Listener, Notification
    from chimera.workspace.store import WorkspaceDir

TRAPPED = ("link", "linkat")

_BURST = 100
_PER_SECOND = 20


class Links:
    def __init__(
        self,
        workspace: WorkspaceDir,
        root: lookup.Root,
        is_stored: Callable[[bytes], bool],
        refresh: Callable[[], None],
    ) -> None:
        self._workspace, self._root = workspace, root
        self._is_stored, self._refresh = is_stored, refresh
        self._spent_until = 0.0

    def __call__(self, listener: Listener, call: Notification, ends: lookup.Ends) -> None:
        now = time.monotonic()
        try:
            if self._is_host_object(*ends[0]):
                listener.answer(call, -errno.EXDEV)
                return
            if self._spent_until < now + _BURST / _PER_SECOND:
                self._spent_until = max(self._spent_until, now) + 1 / _PER_SECOND
                if self._copy_up(listener, call, ends):
                    self._refresh()
        except OSError:
            pass  # The kernel will meet the same obstacle, and name it properly.
        listener.proceed(call)

    def _is_host_object(self, start: bytes, path: bytes) -> bool:
        if b"/objects/" not in path or b"/tmp_" in path:
            return False
        with (
            lookup.Found(self._root, start, path) as old,
            Tree(self._workspace, locked=False) as tree,
        ):
            if not (b".git/" in old.path and stat.S_ISREG(old.mode) and self._is_stored(old.path)):
                return False
            copy = tree.stat(old.path)
        return copy is None or copy.st_ino != old.inode

    def _copy_up(self, listener: Listener, call: Notification, ends: lookup.Ends) -> bool:
        """Whether the view still shows the host's inode for the file."""
        with lookup.Found(self._root, *ends[0]) as old:
            if not stat.S_ISREG(old.mode) or not self._is_stored(old.path):
                return False
            with Tree(self._workspace, locked=False) as tree:
                copy = tree.stat(old.path)
            if copy is None and listener.is_waiting(call):
                dirfd.chmod_at(old.directory, old.name, stat.S_IMODE(old.mode))
            return copy is None or copy.st_ino != old.inode
