"""Finds what a path in a trapped system call means to the guest that made the call."""

import errno
import os
from collections.abc import Callable

from chimera import paths
from chimera.linux import abi, notify
from chimera.linux.notify import Notification

NamePair = tuple[tuple[bytes, bytes], tuple[bytes, bytes], int]
_WITHOUT_DIRECTORIES = {abi.SYSCALLS.get(name) for name in ("link", "rename")}
_WITH_FLAGS = {abi.SYSCALLS[name] for name in ("linkat", "renameat2")}


def read_name(call: Notification, directory: int, address: int) -> tuple[bytes, bytes]:
    """The link in /proc to where the lookup starts, and the path as the guest gave it."""
    path = notify.read_path(call, address)
    directory &= 0xFFFFFFFF
    if path.startswith(b"/"):
        return b"/proc/%d/root" % call.thread, path
    if directory == abi.AT_FDCWD & 0xFFFFFFFF:
        return b"/proc/%d/cwd" % call.thread, path
    return b"/proc/%d/fd/%d" % (call.thread, directory), path


def ends(call: Notification) -> NamePair:
    """The old and the new name of a link or rename, each as `read_name` gives it, and the flags."""
    args = call.args
    if call.number in _WITHOUT_DIRECTORIES:
        args = (abi.AT_FDCWD, args[0], abi.AT_FDCWD, args[1])
    flags = args[4] & 0xFFFFFFFF if call.number in _WITH_FLAGS else 0
    return read_name(call, args[0], args[1]), read_name(call, args[2], args[3]), flags


def is_within_one_mount(ends: NamePair) -> bool:
    """The common case of a link or rename, decided quickly. False if in doubt."""
    try:
        directories = {top + b"/" + os.path.dirname(path.rstrip(b"/")) for top, path in ends[:2]}
        return len(directories) == 1 or _is_one_overlay(*map(os.stat, directories))
    except OSError:
        return False


def _is_one_overlay(one: os.stat_result, other: os.stat_result) -> bool:
    """An absolute symlink leads the lookup to the host's directory, which lies on no overlay."""
    return one.st_dev == other.st_dev and os.major(one.st_dev) == 0


def has_users_rights(call: Notification) -> bool:
    """Those with which the supervisor would act for it. A guest of root's can give them up."""
    return os.geteuid() != 0 or os.stat(b"/proc/%d" % call.thread).st_uid == 0


def missing_directory(start: bytes, path: bytes) -> int:
    """The errno if the path's parent is surely missing, whatever the guest's root, or else 0."""
    from chimera.linux import calls

    directory = os.path.dirname(path.strip(b"/"))
    top = os.open(start, os.O_PATH)
    try:
        resolve = calls.RESOLVE_BENEATH | calls.RESOLVE_NO_SYMLINKS
        os.close(calls.openat2(top, directory or b".", os.O_PATH | os.O_DIRECTORY, resolve))
    except (FileNotFoundError, NotADirectoryError) as error:
        return error.errno or 0
    finally:
        os.close(top)
    return 0


class GuestRoot:
    """The guest's root directory, and the mapping from the guest's paths to the host's."""

    def __init__(self, fd: int, to_host: Callable[[bytes], bytes] = bytes) -> None:
        """`to_host` raises OSError for a path that is not copied on write."""
        self.fd, self.to_host = fd, to_host


class GuestEntry:
    """An entry in the guest's view, which need not exist. Holds its directory open.

    Its `path` is the host's.
    """

    def __init__(self, root: GuestRoot, start: bytes, path: bytes) -> None:
        from chimera.linux import calls

        directory, self.name = os.path.split(path.rstrip(b"/"))
        if self.name in (b"", b".", b".."):
            raise OSError(errno.EINVAL, "not a name")
        resolve = calls.RESOLVE_IN_ROOT | calls.RESOLVE_NO_MAGICLINKS
        whole = os.path.join(os.readlink(start), directory)
        self.directory = calls.openat2(root.fd, whole, os.O_PATH | os.O_DIRECTORY, resolve)
        self.mode = self.inode = 0
        try:
            above = root.to_host(os.readlink(b"/proc/self/fd/%d" % self.directory))
            self.path = paths.join(above, self.name)
            if os.access(self.name, os.F_OK, dir_fd=self.directory, follow_symlinks=False):
                self.mode, self.inode = os.lstat(self.name, dir_fd=self.directory)[:2]
            elif len(self.name) > abi.NAME_MAX:
                raise OSError(errno.ENAMETOOLONG, "not a name")
        except OSError:
            os.close(self.directory)
            raise

    def __enter__(self) -> "GuestEntry":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.directory)

    def is_writable(self, *, parent: bool = False) -> bool:
        """Whether the user may write to this, or else to its `parent`."""
        return os.access(b"." if parent else self.name, os.W_OK, dir_fd=self.directory)
