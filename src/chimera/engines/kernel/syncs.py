"""Makes a guest's `fsync` real, by syncing the file in the workspace's tree.

The overlays are `volatile`, and so ignore the call. Without that option the kernel would sync every
file that it copies up, and the whole file system at each unmount. `O_SYNC` and `msync` need no
help, since they act on the tree's file. For a file that has no name, or a guest that is not
dumpable, the whole file system is synced. Without a seccomp listener no overlay is `volatile`.
"""

import errno
import os
import threading
from collections.abc import Callable

from chimera.engines.kernel.lookup import GuestRoot
from chimera.linux import abi, dirfd
from chimera.linux.notify import Listener, Notification
from chimera.workspace import store

TRAPPED = ("fsync", "fdatasync", "syncfs")

_MAX_THREADS = 32
_DELETED = b" (deleted)"


class SyncTrap:
    """Answers the calls in TRAPPED, in threads where it can."""

    def __init__(
        self, workspace: store.WorkspaceDir, root: GuestRoot, is_stored: Callable[[bytes], bool]
    ) -> None:
        self._workspace, self._root, self._is_stored = workspace, root, is_stored
        self._has_synced_manifest = False
        self._busy: set[int] = set()

    def __call__(self, listener: Listener, call: Notification) -> None:
        try:
            target = self._target(call)
            if target is None:
                listener.proceed(call)
                return
        except OSError as error:
            listener.answer(call, -(error.errno or errno.EIO))
            return
        self._busy.add(call.id)
        try:
            if len(self._busy) <= _MAX_THREADS:
                own = Listener(os.dup(listener.fd))  # The thread may outlast the sandbox.
                try:
                    threading.Thread(
                        target=self._sync_and_close, args=(own, call, *target), daemon=True
                    ).start()
                    return
                except RuntimeError:
                    os.close(own.fd)
        except OSError:
            pass  # Without a thread, the other guests' calls wait for this one.
        self._sync(listener, call, *target)

    def _target(self, call: Notification) -> tuple[int, Callable[[int], None]] | None:
        """A new descriptor and the call to make on it, or None if the tree has nothing to sync."""
        link = b"/proc/%d/fd/%d" % (call.thread, call.args[0] & 0xFFFFFFFF)
        try:
            name = os.readlink(link)
        except FileNotFoundError:
            return None
        except OSError:  # The guest is undumpable, or the path is too long.
            return self._whole_file_system()
        try:
            path = self._root.to_host(name) if name.startswith(b"/") else None
        except OSError:
            path = None
        if path is None or not self._is_stored(path):
            return None
        if call.number == abi.SYSCALLS["syncfs"]:
            return self._whole_file_system()
        try:
            fd = self._open(link, name, path)
        except OSError:
            return self._whole_file_system()
        if fd is None:
            return None
        return fd, os.fsync if call.number == abi.SYSCALLS["fsync"] else os.fdatasync

    def _open(self, link: bytes, name: bytes, path: bytes) -> int | None:
        """None if the file is the host's, or is gone for good. OSError if it cannot be found."""
        if name.endswith(_DELETED):
            is_tmpfile = os.path.basename(name).startswith(b"#")  # It may yet get a name.
            if is_tmpfile or os.stat(link).st_nlink:
                raise FileNotFoundError
            return None
        with dirfd.DirCache(store.TREE, self._workspace.fd) as tree:
            try:
                fd = tree.open(path)
            except dirfd.MISSING:
                fd = None
        try:
            if os.readlink(link) != name:  # It was renamed meanwhile.
                raise FileNotFoundError
        except OSError:
            if fd is not None:
                os.close(fd)
            raise
        return fd

    def _whole_file_system(self) -> tuple[int, Callable[[int], None]]:
        from chimera.linux import calls

        return os.open(b".", dirfd.LIST, dir_fd=self._workspace.fd), calls.syncfs

    def _sync_and_close(
        self, listener: Listener, call: Notification, fd: int, sync: Callable[[int], None]
    ) -> None:
        try:
            self._sync(listener, call, fd, sync)
        finally:
            os.close(listener.fd)

    def _sync(
        self, listener: Listener, call: Notification, fd: int, sync: Callable[[int], None]
    ) -> None:
        """The guest's own call then goes on, to fail as it would natively on a bad descriptor."""
        from chimera.workspace import durability

        try:
            sync(fd)
            if not self._has_synced_manifest:
                durability.sync_manifest(self._workspace)
                self._has_synced_manifest = True
        except OSError as error:
            listener.answer(call, -(error.errno or errno.EIO))
        else:
            listener.proceed(call)
        finally:
            os.close(fd)
            self._busy.discard(call.id)
