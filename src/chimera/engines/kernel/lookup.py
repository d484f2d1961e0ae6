"""Finds what a path in a trapped system call means to the guest that made the call."""

from __future__ import annotations

import errno
import os

from chimera import paths
from chimera.linux import abi, notify

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from chimera.linux.notify import Notification


def spelled(call: Notification, folder: int, address: int) -> tuple[bytes, bytes]:
    """The link in /proc to where the lookup starts, and the path as the guest gave it."""
    path = notify.read_path(call, address)
    folder &= 0xFFFFFFFF
    if path.startswith(b"/"):
        return b"/proc/%d/root" % call.thread, path
    if folder == abi.AT_FDCWD & 0xFFFFFFFF:
        return b"/proc/%d/cwd" % call.thread, path
    return b"/proc/%d/fd/%d" % (call.thread, folder), path


def missing_folder(start: bytes, path: bytes) -> int:
    """The errno if the path's folder is surely missing, whatever the guest's root. Otherwise 0."""
    from chimera.linux import calls

    folder = os.path.dirname(path.strip(b"/"))
    top = os.open(start, os.O_PATH)
    try:
        resolve = calls.RESOLVE_BENEATH | calls.RESOLVE_NO_SYMLINKS
        os.close(calls.openat2(top, folder or b".", os.O_PATH | os.O_DIRECTORY, resolve))
    except (FileNotFoundError, NotADirectoryError) as error:
        return error.errno or 0
    finally:
        os.close(top)
    return 0


class Root:
    """The guest's root folder, and the way from the guest's paths to the host's."""

    def __init__(self, fd: int, to_host: Callable[[bytes], bytes] = bytes) -> None:
        """`to_host` raises OSError for a path that is not copied on write."""
        self.fd, self.to_host = fd, to_host


class Found:
    """An entry in the guest's view, which need not exist. Holds its folder open.

    Its `path` is the host's.
    """

    def __init__(self, root: Root, start: bytes, path: bytes) -> None:
        from chimera.linux import calls

        folder, self.name = os.path.split(path.rstrip(b"/"))
        if self.name in (b"", b".", b".."):
            raise OSError(errno.EINVAL, "not a name")
        resolve = calls.RESOLVE_IN_ROOT | calls.RESOLVE_NO_MAGICLINKS
        whole = os.path.join(os.readlink(start), folder)
        self.folder = calls.openat2(root.fd, whole, os.O_PATH | os.O_DIRECTORY, resolve)
        self.mode = self.inode = 0
        try:
            above = root.to_host(os.readlink(b"/proc/self/fd/%d" % self.folder))
            self.path = paths.join(above, self.name)
            if os.access(self.name, os.F_OK, dir_fd=self.folder, follow_symlinks=False):
                self.mode, self.inode = os.lstat(self.name, dir_fd=self.folder)[:2]
            elif len(self.name) > abi.NAME_MAX:
                raise OSError(errno.ENAMETOOLONG, "not a name")
        except OSError:
            os.close(self.folder)
            raise

    def __enter__(self) -> Found:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.folder)

    def is_writable(self, *, folder: bool = False) -> bool:
        """Whether the user may write to this, or with `folder` to the folder that holds it."""
        return os.access(b"." if folder else self.name, os.W_OK, dir_fd=self.folder)
