"""The renames that an apply is made of, also on file systems that lack the atomic ones.

On a container's overlay root, renaming a directory from the image gives EXDEV, though each file in
it moves. Such a directory is moved piecewise. That copies and deletes nothing, so a move that was
cut short can be made again, either way.
"""

import errno
import os
import stat

from chimera import paths
from chimera.linux import abi, calls, dirfd
from chimera.linux.dirfd import DirCache
from chimera.workspace.tree import copying

_SIDE = b".side"
_TRASH = b".trash"
_PART = b".part"
_PIECEWISE = b".drain"
_MODES = b".modes"


def put(host: DirCache, source: bytes, target: bytes) -> None:
    """Rename within one directory. Raises FileExistsError rather than replace anything."""
    directory, old = host.locate(source)
    new = paths.split(target)[1]
    try:
        calls.renameat2(directory, old, directory, new, abi.RENAME_NOREPLACE)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        if host.stat(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.rename(old, new, src_dir_fd=directory, dst_dir_fd=directory)


def set_aside(host: DirCache, target: bytes, spare: bytes, suffix: bytes = b"") -> None:
    """`put`, for what the host had."""
    try:
        put(host, target, spare + suffix)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        into = spare + _PIECEWISE
        _move_entries(host, target, into, into + _MODES)
        put(host, into, spare + suffix)
        dirfd.remove_tree(*host.locate(into + _MODES))  # only once it has its final name


def exchange(host: DirCache, spare: bytes, target: bytes) -> None:
    directory, name = host.locate(spare)
    other = paths.split(target)[1]
    try:
        calls.renameat2(directory, name, directory, other, abi.RENAME_EXCHANGE)
        return
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EXDEV):
            raise
    # NFS and some FUSE file systems: with a second link the target is at least never missing.
    both = {"src_dir_fd": directory, "dst_dir_fd": directory}
    try:
        if stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode):
            raise IsADirectoryError
        os.link(other, name + _SIDE, **both, follow_symlinks=False)
    except OSError:
        set_aside(host, target, spare, _SIDE)
        both = dict.fromkeys(both, host.locate(spare)[0])
    os.rename(name, other, **both)
    os.rename(name + _SIDE, name, **both)


def repair(host: DirCache, spare: bytes, target: bytes) -> None:
    """Clear up after an exchange, a copy or a removal that was cut short."""
    if not host.stat(paths.parent(spare)):
        return
    _revert_piecewise_move(host, target, spare + _PIECEWISE)
    if host.stat(spare + _SIDE):
        if not host.stat(spare):
            put(host, spare + _SIDE, spare)
        elif not host.stat(target):
            put(host, spare + _SIDE, target)
    for leftover in (_SIDE, _TRASH, _PART):
        if host.stat(spare + leftover):
            dirfd.remove_tree(*host.locate(spare + leftover))


def discard(side: DirCache, path: bytes) -> None:
    """Remove an entry, so that no half of it is ever found under its name."""
    status = side.stat(path)
    if status and stat.S_ISDIR(status.st_mode):
        dirfd.remove_tree(*side.locate(path + _TRASH))
        put(side, path, path + _TRASH)
        side.forget(path)
        path += _TRASH
    if status:
        dirfd.remove_tree(*side.locate(path))


def move(source: DirCache, old: bytes, target: DirCache, new: bytes) -> bool:
    """Move an entry. Across file systems it is copied, the original stays, and this is False."""
    directory, name = source.locate(old)
    new_directory, new_name = target.locate(new)
    try:
        try:
            os.rename(name, new_name, src_dir_fd=directory, dst_dir_fd=new_directory)
        except PermissionError:  # To get a new parent, a directory must itself be writable.
            mode = os.lstat(name, dir_fd=directory).st_mode
            if not stat.S_ISDIR(mode) or mode & 0o200:
                raise
            dirfd.chmod_at(directory, name, stat.S_IMODE(mode) | 0o200)
            os.rename(name, new_name, src_dir_fd=directory, dst_dir_fd=new_directory)
            dirfd.chmod_at(new_directory, new_name, stat.S_IMODE(mode))
        return True
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    discard(target, new)
    discard(target, new + _PART)
    copying.copy_tree(source, old, target, new + _PART, lambda: None)
    target.forget(new + _PART)
    put(target, new + _PART, new)
    return False


def _revert_piecewise_move(host: DirCache, top: bytes, into: bytes) -> None:
    """Take back what there is of the piecewise move in `set_aside`."""
    if host.stat(into):
        _move_entries(host, into, top, None)
    if not host.stat(into + _MODES):
        return
    with open(host.open(into + _MODES), "rb") as mode_log:
        lent = [line.split(b" ", 1) for line in mode_log.read().split(b"\0")[:-1]]
    for mode, path in reversed(lent):
        status = host.stat(path) if paths.is_normal(path) and paths.within(path, top) else None
        if status and stat.S_ISDIR(status.st_mode):
            host.chmod(path, int(mode, 8))
    dirfd.remove_tree(*host.locate(into + _MODES))


def _open_up(host: DirCache, path: bytes, mode: int, mode_log: bytes | None) -> None:
    if mode & 0o700 == 0o700:
        return
    if mode_log:
        directory, name = host.locate(mode_log)
        fd = os.open(
            name, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=directory
        )
        try:
            dirfd.write_all(fd, b"%o %s\0" % (mode, path))
        finally:
            os.close(fd)
    host.chmod(path, mode | 0o700)


def _move_entries(host: DirCache, top: bytes, into: bytes, mode_log: bytes | None) -> None:
    """`mode_log` gets the mode of each opened-up directory. It is None on the way back."""
    pending: list[tuple[bytes, bytes, os.stat_result | None, bool]] = [(top, into, None, False)]
    while pending:
        source, target, status, is_new = pending.pop()
        if status is None:
            status = os.fstat(host.at(source))
            _open_up(host, source, stat.S_IMODE(status.st_mode), mode_log)
            is_new = not host.stat(target)
            if is_new:
                directory, name = host.locate(target)
                os.mkdir(name, 0o700, dir_fd=directory)
        inner = _move_files(host, source, target)
        if inner:
            pending.append((source, target, status, is_new))
            pending += [(paths.join(source, n), paths.join(target, n), None, False) for n in inner]
            continue
        if is_new:
            copying.copy_directory_attributes(host, source, target, status)
        directory, name = host.locate(source)
        os.rmdir(name, dir_fd=directory)
        host.forget(source)
    host.forget(into)


def _move_files(host: DirCache, source: bytes, target: bytes) -> list[bytes]:
    """Returns the names of the directories, which stay."""
    inner = []
    above = os.dup(host.at(source))
    try:
        for name in dirfd.names_in(above):
            if stat.S_ISDIR(os.lstat(name, dir_fd=above).st_mode):
                inner.append(name)
            else:
                calls.renameat2(above, name, host.at(target), name, abi.RENAME_NOREPLACE)
    finally:
        os.close(above)
    return inner
