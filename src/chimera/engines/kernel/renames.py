"""Makes renaming a host folder work.

Without `redirect_dir`, which a user namespace may not use, overlayfs renames only folders that
lie wholly in the upper layer. So each rename waits here while such a folder is moved there, and
then goes ahead as the guest's own call, under the kernel's own checks. Nothing here is a wall:
a guest that changes the path meanwhile just gets EXDEV.
"""

from __future__ import annotations

import errno
import os
import stat

from chimera import paths
from chimera.linux import abi, notify

TYPE_CHECKING = False
if TYPE_CHECKING:
    from chimera.engines.kernel.mover import Mover
    from chimera.linux.notify import Listener, Notification
    from chimera.workspace.store import Stored

TRAPPED = ("rename", "renameat", "renameat2")


class Renames:
    def __init__(
        self, workspace: Stored, root: int, writable: dict[bytes, bool], fixed: set[bytes]
    ) -> None:
        """`writable` says of each mount whether it is a stored layer. `fixed` must not move."""
        self._workspace, self._root = workspace, root
        self._writable = writable
        self._holding = {above for path in fixed for above in paths.ancestors(path)}
        self._fixed = fixed
        self._mover: Mover | None = None

    def __call__(self, listener: Listener, call: Notification) -> None:
        try:
            movers = self._folders_to_move(call)
        except OSError:
            movers = []  # The kernel will meet the same obstacle, and name it properly.
        if any(path in self._holding for path in movers):
            listener.answer(call, -errno.EBUSY)
            return
        try:
            for path in movers:
                if listener.is_waiting(call):
                    self._move(path)
        except OSError as error:
            listener.answer(call, -(error.errno or errno.EIO))
        else:
            listener.proceed(call)

    def _folders_to_move(self, call: Notification) -> list[bytes]:
        args = call.args
        if call.number == abi.SYSCALLS.get("rename"):
            args = (abi.AT_FDCWD, args[0], abi.AT_FDCWD, args[1])
        exchange = call.number == abi.SYSCALLS["renameat2"] and args[4] & abi.RENAME_EXCHANGE
        source = _spelled(call, args[0], args[1])
        if not exchange and _is_plainly_a_file(*source):
            return []
        old, old_mode = self._resolve(*source)
        if not exchange and not stat.S_ISDIR(old_mode):
            return []
        new, new_mode = self._resolve(*_spelled(call, args[2], args[3]))
        moved = [old] if stat.S_ISDIR(old_mode) else []
        moved += [new] if exchange and stat.S_ISDIR(new_mode) else []
        if paths.within(new, old):
            return []
        if any(path in self._holding for path in moved):
            return moved
        mount = paths.enclosing(paths.parent(old), self._writable)
        if mount is None or mount != paths.enclosing(paths.parent(new), self._writable):
            return []
        return [path for path in moved if self._writable[mount] and path not in self._fixed]

    def _resolve(self, start: bytes, path: bytes) -> tuple[bytes, int]:
        """The real path in the guest's view, and the mode of what is there, or 0."""
        from chimera.linux import calls

        folder, name = os.path.split(path.rstrip(b"/"))
        if name in (b"", b".", b".."):
            raise OSError(errno.EINVAL, "not a name")
        resolve = calls.RESOLVE_IN_ROOT | calls.RESOLVE_NO_MAGICLINKS
        whole = os.path.join(os.readlink(start), folder)
        fd = calls.openat2(self._root, whole, os.O_PATH | os.O_DIRECTORY, resolve)
        try:
            real = paths.join(os.readlink(b"/proc/self/fd/%d" % fd), name)
            try:
                return real, os.lstat(name, dir_fd=fd).st_mode
            except FileNotFoundError:
                return real, 0
        finally:
            os.close(fd)

    def _move(self, path: bytes) -> None:
        if self._mover is None:
            from chimera.engines.kernel.mover import Mover

            self._mover = Mover(self._workspace, self._root)
        self._mover.move_up(path)


def _spelled(call: Notification, folder: int, address: int) -> tuple[bytes, bytes]:
    """The link in /proc to where the lookup starts, and the path as the guest gave it."""
    path = notify.read_path(call, address)
    folder &= 0xFFFFFFFF
    if path.startswith(b"/"):
        return b"/proc/%d/root" % call.thread, path
    if folder == abi.AT_FDCWD & 0xFFFFFFFF:
        return b"/proc/%d/cwd" % call.thread, path
    return b"/proc/%d/fd/%d" % (call.thread, folder), path


def _is_plainly_a_file(start: bytes, path: bytes) -> bool:
    """The common case, in one call. An absolute symlink leads this lookup astray, harmlessly."""
    try:
        return not stat.S_ISDIR(os.lstat(start + b"/" + path).st_mode)
    except OSError:
        return False
