"""Makes renaming a host directory work.

Without `redirect_dir`, which a user namespace may not use, overlayfs renames only directories that
lie wholly in the upper layer. So each rename waits here while such a directory is moved there, and
then goes ahead as the guest's own call, under the kernel's own checks. Nothing here is a wall:
a guest that changes the path meanwhile just gets EXDEV.

A move costs a process its working directory there, so none is made for a doomed call. That call
is refused here, since another guest's could clear its way before the kernel looked.
"""

from __future__ import annotations

import errno
import os
import stat
from typing import TYPE_CHECKING

from chimera import paths
from chimera.engines.kernel import lookup
from chimera.linux import abi, dirfd

if TYPE_CHECKING:
    from chimera.engines.kernel.lookup import Found
    from chimera.engines.kernel.mover import Mover
    from chimera.linux.notify import Listener, Notification
    from chimera.workspace.store import WorkspaceDir

TRAPPED = ("rename", "renameat", "renameat2")


class _RefusedError(Exception):
    """The call is to fail with this errno."""


class Renames:
    def __init__(
        self,
        workspace: WorkspaceDir,
        root: lookup.Root,
        whole: int,
        writable: dict[bytes, bool],
        fixed: set[bytes],
        pinned: set[bytes],
        removable: set[bytes],
    ) -> None:
        """`writable` says of each mount whether it is a stored layer. `fixed` must not move.

        Nor must the directories in `pinned`, which changes during the run. `whole` is the view with
        everything at its host path. `removable` has the mounts that can go, but not move.
        """
        self._workspace, self._root, self._whole = workspace, root, whole
        self._writable = writable
        self._holding = paths.above(fixed)
        self._fixed, self._pinned, self._removable = fixed, pinned, removable
        self._mover: Mover | None = None

    def __call__(self, listener: Listener, call: Notification, ends: lookup.Ends) -> None:
        try:
            movers = self._directories_to_move(ends)
        except _RefusedError as refusal:
            listener.answer(call, -refusal.args[0])
            return
        except OSError:
            movers = []  # The kernel will meet the same obstacle, and name it properly.
        try:
            for path in movers:
                if listener.is_waiting(call):
                    self._move(path)
        except OSError as error:
            listener.answer(call, -(error.errno or errno.EIO))
        else:
            listener.proceed(call)

    def _directories_to_move(self, given: lookup.Ends) -> list[bytes]:
        source, target, flags = given
        if flags != abi.RENAME_EXCHANGE and _is_plainly_a_file(*source):
            return []
        if flags > abi.RENAME_EXCHANGE:
            return []
        with self._find(*source) as old, self._find(*target) as new:
            ends = (old, new) if flags == abi.RENAME_EXCHANGE else (old,)
            moved = [end for end in ends if stat.S_ISDIR(end.mode)]
            if not moved or old.path == new.path:
                return []
            doom = _doom(old, new, flags)
            if not doom and any(e.path in self._holding or e.path in self._pinned for e in moved):
                raise _RefusedError(errno.EBUSY)
            if not doom and any(paths.within(p, e.path) for p in self._removable for e in moved):
                raise _RefusedError(errno.EXDEV)  # `mv` then copies, and removes.
            mount = paths.enclosing(paths.parent(old.path), self._writable)
            if mount is None or mount != paths.enclosing(paths.parent(new.path), self._writable):
                return []
            if not self._writable[mount] or not _is_permitted(old, new, moved):
                return []
            if doom:
                raise _RefusedError(doom)
            if not flags and new.mode and _has_entries(new):
                raise _RefusedError(errno.ENOTEMPTY)  # overlayfs would say EXDEV first
            return [end.path for end in moved if end.path not in self._fixed]

    def _find(self, start: bytes, path: bytes) -> Found:
        try:
            return lookup.Found(self._root, start, path)
        except dirfd.MISSING:
            if doom := lookup.missing_directory(start, path):
                raise _RefusedError(doom) from None
            raise

    def _move(self, path: bytes) -> None:
        if self._mover is None:
            from chimera.engines.kernel.mover import Mover

            self._mover = Mover(self._workspace, self._whole)
        self._mover.move_up(path)


def _doom(old: Found, new: Found, flags: int) -> int:
    """The errno of a call that cannot work, or 0."""
    if not old.mode or (flags == abi.RENAME_EXCHANGE and not new.mode):
        return errno.ENOENT
    if flags == abi.RENAME_NOREPLACE and new.mode:
        return errno.EEXIST
    if paths.within(new.path, old.path):
        return errno.EINVAL
    if paths.within(old.path, new.path):
        return errno.EINVAL if flags else errno.ENOTEMPTY
    return errno.ENOTDIR if not flags and new.mode and not stat.S_ISDIR(new.mode) else 0


def _is_permitted(old: Found, new: Found, moved: list[Found]) -> bool:
    if not (old.is_writable(directory=True) and new.is_writable(directory=True)):
        return False
    # A directory that gets another parent has its `..` rewritten.
    same_parent = paths.parent(old.path) == paths.parent(new.path)
    return same_parent or all(end.is_writable() for end in moved)


def _has_entries(directory: Found) -> bool:
    try:
        with os.scandir(dirfd.through_proc(directory.directory, directory.name)) as entries:
            return next(entries, None) is not None
    except PermissionError:
        return False


def _is_plainly_a_file(start: bytes, path: bytes) -> bool:
    """The common case, in one call. An absolute symlink leads this lookup astray, harmlessly."""
    try:
        return not stat.S_ISDIR(os.lstat(start + b"/" + path).st_mode)
    except OSError:
        return False
