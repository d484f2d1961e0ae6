"""The renames that an apply is made of, also on file systems that lack the atomic ones."""

from __future__ import annotations

import errno
import os
import stat

from chimera import paths
from chimera.linux import abi, calls, folders
from chimera.linux.folders import Folders
from chimera.workspace.apply import draining
from chimera.workspace.copying import copy_tree

_SIDE = b".side"
_TRASH = b".trash"
_PART = b".part"
_DRAIN = b".drain"


def put(host: Folders, source: bytes, target: bytes) -> None:
    """Rename within one folder. Raises FileExistsError rather than replace anything."""
    folder, old = host.locate(source)
    new = paths.split(target)[1]
    try:
        calls.renameat2(folder, old, folder, new, abi.RENAME_NOREPLACE)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        if host.stat(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.rename(old, new, src_dir_fd=folder, dst_dir_fd=folder)


def set_aside(host: Folders, target: bytes, spare: bytes, suffix: bytes = b"") -> None:
    """`put`, for what the host had."""
    try:
        put(host, target, spare + suffix)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        draining.drain(host, target, spare + _DRAIN)
        put(host, spare + _DRAIN, spare + suffix)
        draining.finish(host, spare + _DRAIN)


def exchange(host: Folders, spare: bytes, target: bytes) -> None:
    folder, name = host.locate(spare)
    other = paths.split(target)[1]
    try:
        calls.renameat2(folder, name, folder, other, abi.RENAME_EXCHANGE)
        return
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EXDEV):
            raise
    # NFS and some FUSE file systems: with a second link the target is at least never missing.
    both = {"src_dir_fd": folder, "dst_dir_fd": folder}
    try:
        if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
            raise IsADirectoryError
        os.link(other, name + _SIDE, **both, follow_symlinks=False)
    except OSError:
        set_aside(host, target, spare, _SIDE)
        both = dict.fromkeys(both, host.locate(spare)[0])
    os.rename(name, other, **both)
    os.rename(name + _SIDE, name, **both)


def mend(host: Folders, spare: bytes, target: bytes) -> None:
    """Clear up after an exchange, a copy or a removal that was cut short."""
    if not host.stat(paths.parent(spare)):
        return
    draining.put_back(host, target, spare + _DRAIN)
    if host.stat(spare + _SIDE):
        if not host.stat(spare):
            put(host, spare + _SIDE, spare)
        elif not host.stat(target):
            put(host, spare + _SIDE, target)
    for leftover in (_SIDE, _TRASH, _PART):
        if host.stat(spare + leftover):
            folders.remove_tree(*host.locate(spare + leftover))


def discard(side: Folders, path: bytes) -> None:
    """Remove an entry, so that no half of it is ever found under its name."""
    status = side.stat(path)
    if status and stat.S_ISDIR(status.st_mode):
        folders.remove_tree(*side.locate(path + _TRASH))
        put(side, path, path + _TRASH)
        side.forget(path)
        path += _TRASH
    if status:
        folders.remove_tree(*side.locate(path))


def carry(source: Folders, old: bytes, target: Folders, new: bytes) -> bool:
    """Move an entry. Across file systems it is copied, the original stays, and this is False."""
    folder, name = source.locate(old)
    new_folder, new_name = target.locate(new)
    try:
        try:
            os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)
        except PermissionError:  # To get a new parent, a folder must itself be writable.
            mode = os.lstat(name, dir_fd=folder).st_mode
            if not stat.S_ISDIR(mode) or mode & 0o200:
                raise
            folders.chmod_at(folder, name, stat.S_IMODE(mode) | 0o200)
            os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)
            folders.chmod_at(new_folder, new_name, stat.S_IMODE(mode))
        return True
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    discard(target, new)
    discard(target, new + _PART)
    copy_tree(source, old, target, new + _PART, lambda: None)
    target.forget(new + _PART)
    put(target, new + _PART, new)
    return False
