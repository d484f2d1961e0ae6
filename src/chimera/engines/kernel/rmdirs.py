"""Lets a guest remove a directory that is a mount point only because it is shown in a closed one.

The kernel refuses that within the mount's own namespace. From the supervisor's it works, and the
mount goes with the directory.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera import paths
from chimera.engines.kernel import lookup
from chimera.linux import abi, dirfd

if TYPE_CHECKING:
    from chimera.linux.notify import Listener, Notification

TRAPPED = ("rmdir", "unlinkat")


class Rmdirs:
    def __init__(
        self, root: lookup.Root, removable: set[bytes], removed: Callable[[bytes], None]
    ) -> None:
        self._root, self._removable, self._removed = root, removable, removed
        self._names = {paths.split(path)[1] for path in removable}

    def __call__(self, listener: Listener, call: Notification) -> None:
        args = call.args
        if call.number == abi.SYSCALLS.get("rmdir"):
            args = (abi.AT_FDCWD, args[0], abi.AT_REMOVEDIR)
        try:
            start, path = lookup.spelled(call, args[0], args[1])
            is_rmdir = args[2] & 0xFFFFFFFF == abi.AT_REMOVEDIR
            if is_rmdir and os.path.basename(path.rstrip(b"/")) in self._names:
                with lookup.Found(self._root, start, path) as found:
                    if found.path in self._removable and lookup.has_users_rights(call):
                        self._remove(listener, call, found)
                        return
        except OSError:
            pass  # The kernel will meet the same obstacle, and name it properly.
        listener.proceed(call)

    def _remove(self, listener: Listener, call: Notification, found: lookup.Found) -> None:
        # Below the mount, the host's entries do not show.
        if os.listdir(dirfd.through_proc(found.directory, found.name)):
            listener.answer(call, -errno.ENOTEMPTY)
        elif listener.is_waiting(call):
            os.rmdir(found.name, dir_fd=found.directory)
            self._removed(found.path)
            listener.answer(call, 0)
