"""Exact copies of files and trees: shared blocks where the file system can, and holes kept."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from chimera import paths
from chimera.linux import abi, dirfd
from chimera.linux.dirfd import DirCache
from chimera.workspace.state import CHUNK
from chimera.workspace.tree import ACCESS_ACL, DEFAULT_ACL, Tree, raw_acl
from chimera.workspace.tree.sparse import extents


def copy_content(source: int, target: int, size: int) -> None:
    try:
        fcntl.ioctl(target, abi.FICLONE, source)
        return
    except OSError:
        pass
    for offset, length in extents(source, size):
        os.lseek(target, offset, os.SEEK_SET)
        end = offset + length
        while offset < end and (
            sent := os.sendfile(target, source, offset, min(end - offset, 64 * CHUNK))
        ):
            offset += sent
    os.ftruncate(target, size)


def copy_tree(
    source: DirCache, top: bytes, target: DirCache, into: bytes, tick: Callable[[], None]
) -> None:
    """Copy the entry `top`, with all below it, to the new path `into`."""
    first_names: dict[int, bytes] = {}
    pending = [(top, into)]
    made: list[tuple[bytes, os.stat_result]] = []
    while pending:
        old, new = pending.pop()
        status = DirCache.stat(source, old)  # A whiteout is copied in the format that it has.
        if status is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), old)
        tick()
        if stat.S_ISDIR(status.st_mode):
            if new != paths.ROOT:
                directory, name = target.locate(new)
                os.mkdir(name, 0o700, dir_fd=directory)
            fd = _open(source, old, status)
            try:
                _copy_xattrs(fd, dirfd.through_proc(target.at(new)))
                names = [os.fsencode(name) for name in os.listdir(fd)]
            finally:
                os.close(fd)
            pending += [(paths.join(old, n), paths.join(new, n)) for n in names]
            made.append((new, status))
        elif status.st_ino in first_names:
            link(target, first_names[status.st_ino], new)
        else:
            _copy_leaf(source, old, target, new, status)
            _finish(source, target, new, status)
            if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                first_names[status.st_ino] = new
    for new, status in reversed(made):
        _finish(source, target, new, status)


def link(side: DirCache, existing: bytes, new: bytes) -> None:
    directory, name = side.locate(existing)
    directory = os.dup(directory)
    try:
        new_directory, new_name = side.locate(new)
        os.link(
            name, new_name, src_dir_fd=directory, dst_dir_fd=new_directory, follow_symlinks=False
        )
    finally:
        os.close(directory)


def _open(source: DirCache, path: bytes, status: os.stat_result) -> int:
    """A tree lends itself permissions. Any other source is about to be deleted."""
    needed = 0o500 if stat.S_ISDIR(status.st_mode) else 0o400
    closed = status.st_mode & needed != needed and status.st_uid == os.geteuid() != 0
    if closed and not isinstance(source, Tree):
        source.chmod(path, stat.S_IMODE(status.st_mode) | needed)
    return source.open(path)


def _copy_leaf(
    source: DirCache, old: bytes, target: DirCache, new: bytes, status: os.stat_result
) -> None:
    directory, name = target.locate(new)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(source.readlink(old), name, dir_fd=directory)
    elif not stat.S_ISREG(status.st_mode):
        os.mknod(name, stat.S_IFMT(status.st_mode), status.st_rdev, dir_fd=directory)
    else:
        with open(_open(source, old, status), "rb", 0) as original:
            fd = os.open(name, dirfd.CREATE, 0o600, dir_fd=directory)
            try:
                copy_content(original.fileno(), fd, status.st_size)
                _copy_xattrs(original.fileno(), fd)
            finally:
                os.close(fd)


def _copy_xattrs(source: int, target: int | bytes) -> None:
    try:
        names = os.listxattr(source)
    except OSError:
        return
    for name in names:
        try:
            os.setxattr(target, name, os.getxattr(source, name))
        except OSError as error:
            if name.startswith("user.") and error.errno != errno.ENOTSUP:
                raise


def _finish(source: DirCache, target: DirCache, path: bytes, status: os.stat_result) -> None:
    directory, name = target.locate(path)
    if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
        with suppress(PermissionError):
            os.chown(name, status.st_uid, status.st_gid, dir_fd=directory, follow_symlinks=False)
    times = (status.st_atime_ns, status.st_mtime_ns)
    os.utime(name, ns=times, dir_fd=directory, follow_symlinks=False)
    if not stat.S_ISLNK(status.st_mode):
        mode = source.mode(status) if isinstance(source, Tree) else stat.S_IMODE(status.st_mode)
        dirfd.chmod_at(directory, name, mode)


def copy_directory_attributes(
    view: DirCache, source: bytes, target: bytes, status: os.stat_result, tree: Tree | None = None
) -> None:
    """Give `target` the attributes of `source`, which had this status.

    `tree` is the upper layer, if `view` is an overlay. That refuses an ACL which names a user whom
    its namespace does not map.
    """
    fd = view.open(target)
    try:
        original = dirfd.through_proc(view.at(source))
        for name in os.listxattr(original):
            if name.startswith("user."):
                os.setxattr(fd, name, os.getxattr(original, name))
        upper = b"/proc/self/fd/%d" % (tree.at(target) if tree else fd)
        inherited = os.listxattr(upper)
        for name in (ACCESS_ACL, DEFAULT_ACL):
            if acl := raw_acl(original, name):
                os.setxattr(upper, name, acl)
            elif name in inherited:
                os.removexattr(upper, name)
        if os.geteuid() == 0:
            os.chown(fd, status.st_uid, status.st_gid)
        os.chmod(fd, stat.S_IMODE(status.st_mode))
        os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
    finally:
        os.close(fd)
