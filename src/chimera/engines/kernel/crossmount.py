"""Makes `link` and `rename` work between two overlays that show one file system of the host's.

The kernel refuses both across mounts, and each directory that is shown in a closed one is a mount:
pnpm and uv link from their caches into the project. But all stored layers have their upper side
in one tree. So the entry gets a spare name there, which no overlay has looked up yet, and the
receiving overlay then renames it, under the kernel's own checks.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import ExitStack

from chimera import paths
from chimera.engines.kernel import lookup
from chimera.engines.kernel.lookup import GuestEntry
from chimera.engines.kernel.mover import DirectoryMover
from chimera.linux import abi, calls, dirfd
from chimera.linux.notify import Listener, Notification
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree, rename_journal


class CrossMount:
    """Carries out a guest's link or rename from one stored layer to another."""

    def __init__(
        self,
        workspace: WorkspaceDir,
        root: lookup.GuestRoot,
        crosses: Callable[[bytes, bytes], bool],
    ) -> None:
        """`crosses` tells whether an entry may go between two paths, and needs help to."""
        self._workspace, self._root, self._crosses = workspace, root, crosses
        self._mover = DirectoryMover(workspace, root.fd)
        self._journal = rename_journal.SpareJournal(workspace)

    def close(self) -> None:
        self._journal.close()

    def handle(
        self, listener: Listener, call: Notification, ends: lookup.NamePair, *, is_link: bool
    ) -> bool:
        """Whether the call was one for this class, and has been answered."""
        source, target, flags = ends
        with ExitStack() as stack:
            try:
                old = stack.enter_context(GuestEntry(self._root, *source))
                new = stack.enter_context(GuestEntry(self._root, *target))
                is_user = lookup.has_users_rights(call)
                is_plain = not (source[1].endswith(b"/") or target[1].endswith(b"/"))
                if not (is_user and self._crosses(old.path, new.path) and _is_movable(old)):
                    return False
            except OSError:
                return False
            if is_link:
                follows = flags & abi.AT_SYMLINK_FOLLOW and stat.S_ISLNK(old.mode)
                # A local `git clone` insists that both names show one device. Refused, it copies.
                if follows or flags & ~abi.AT_SYMLINK_FOLLOW or _is_git_object(old.path):
                    return False
            elif flags not in (0, abi.RENAME_NOREPLACE):
                return False
            if not (is_plain or stat.S_ISDIR(old.mode)) or not listener.is_waiting(call):
                return False
            try:
                if is_link:
                    self._add_name(old, new)
                else:
                    self._rename(old, new, flags)
            except OSError as error:
                listener.answer(call, -(error.errno or errno.EIO))
            else:
                listener.answer(call, 0)
        return True

    def _add_name(self, old: GuestEntry, new: GuestEntry) -> None:
        if new.mode or not old.mode:
            raise _error(errno.EEXIST if old.mode else errno.ENOENT)
        if stat.S_ISDIR(old.mode):
            raise _error(errno.EPERM)
        self._link(old, new, abi.RENAME_NOREPLACE)

    def _rename(self, old: GuestEntry, new: GuestEntry, flags: int) -> None:
        if not (old.is_writable(parent=True) and new.is_writable(parent=True)):
            raise _error(errno.EACCES)
        if stat.S_ISDIR(old.mode):
            self._move_directory(old, new, flags)
        elif self._link(old, new, flags):
            os.unlink(old.name, dir_fd=old.directory)

    def _link(self, old: GuestEntry, new: GuestEntry, flags: int) -> bool:
        """False if the two names were one file already."""
        with Tree(self._workspace, locked=False) as tree:
            _copy_up(tree, old.path, old.directory, old.name)
            _copy_up(tree, paths.parent(new.path), new.directory, b".")
            source, target = tree.stat(old.path), tree.stat(new.path)
            if source and target and source.st_ino == target.st_ino and not flags:
                return False
            spare = rename_journal.spare_name()
            self._journal.begin(b"", [paths.join(paths.parent(new.path), spare)])
            above = os.dup(tree.at(paths.parent(old.path)))
            try:
                into = tree.at(paths.parent(new.path))
                os.link(old.name, spare, src_dir_fd=above, dst_dir_fd=into, follow_symlinks=False)
            finally:
                os.close(above)
            try:
                calls.renameat2(new.directory, spare, new.directory, new.name, flags)
            except OSError:
                os.unlink(spare, dir_fd=into)
                raise
        return True

    def _move_directory(self, old: GuestEntry, new: GuestEntry, flags: int) -> None:
        self._mover.move_up(old.path)
        spare = rename_journal.spare_name()
        ends = [paths.join(paths.parent(end.path), spare) for end in (old, new)]
        with Tree(self._workspace, locked=False) as tree:
            _copy_up(tree, paths.parent(new.path), new.directory, b".")
            self._journal.begin(old.path, ends)
            os.rename(old.name, spare, src_dir_fd=old.directory, dst_dir_fd=old.directory)
            try:
                _rename_in(tree, *ends)
                try:
                    calls.renameat2(new.directory, spare, new.directory, new.name, flags)
                except OSError:
                    _rename_in(tree, *reversed(ends))
                    raise
            except OSError:
                os.rename(spare, old.name, src_dir_fd=old.directory, dst_dir_fd=old.directory)
                raise


def _is_movable(old: GuestEntry) -> bool:
    """Not what covers a path that was denied during the run: a socket, or a directory's mount."""
    if not old.mode:
        return True  # It is to be ENOENT, as on the host.
    if stat.S_ISDIR(old.mode):
        return os.lstat(old.name, dir_fd=old.directory).st_dev == os.fstat(old.directory).st_dev
    return stat.S_ISREG(old.mode) or stat.S_ISLNK(old.mode) or stat.S_ISFIFO(old.mode)


def _is_git_object(path: bytes) -> bool:
    above, found, rest = path.partition(b"/objects/")
    return bool(found) and above.endswith(b".git") and b"tmp_" not in rest


def _copy_up(tree: Tree, path: bytes, directory: int, name: bytes) -> None:
    """Setting the times that it has already makes overlayfs copy it."""
    if tree.stat(path) is None:
        status = os.lstat(name, dir_fd=directory)
        times = (status.st_atime_ns, status.st_mtime_ns)
        try:
            os.utime(name, ns=times, dir_fd=directory, follow_symlinks=False)
        except OSError as error:  # For another user's, let the program copy instead.
            is_foreign = error.errno in (errno.EPERM, errno.EOVERFLOW)
            raise _error(errno.EXDEV) if is_foreign else error from None


def _rename_in(tree: dirfd.DirCache, old: bytes, new: bytes) -> None:
    above = os.dup(tree.at(paths.parent(old)))
    try:
        into, name = tree.locate(new)
        os.rename(paths.split(old)[1], name, src_dir_fd=above, dst_dir_fd=into)
    finally:
        os.close(above)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
