"""Finds out whether a host program can still write to a file: by a descriptor, or a shared mapping.

Its writes would follow the inode, and be lost once another file has the name. The kernel refuses
a read lease on such a file. Where leases are not to be had, /proc tells of this user's processes.
"""

import fcntl
import os
import signal
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Self

from chimera.linux.dirfd import DirCache

REASON = "a program on the host has it open for writing"
_SQLITE_SUFFIXES = (b"-wal", b"-shm", b"-journal")
_NETWORK_FILE_SYSTEMS = (b"nfs", b"nfs4", b"cifs", b"smb3")
"""These also refuse a lease whenever the server has not delegated the file."""


class FileLease:
    """A read lease. While it is held, a program that opens the file for writing waits."""

    def __init__(self, fd: int | None = None, *, had_writer: bool = False) -> None:
        self._fd, self.had_writer = fd, had_writer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def is_contested(self) -> bool:
        """Whether a program has the file open for writing, or waits in `open` to do so."""
        if self._fd is None:
            return self.had_writer
        return fcntl.fcntl(self._fd, fcntl.F_GETLEASE) == fcntl.F_UNLCK


def take_lease(fd: int, kind: int) -> None:
    # The holder is signalled when another opens the file. SIGIO would kill it; SIGURG is ignored.
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, kind)


class Writers:
    """Finds the writers of host files. It reads /proc once, so make a new one for each pass."""

    def __init__(self, host: DirCache) -> None:
        self._host = host

    def reason(self, path: bytes) -> str | None:
        """Why `path` must not be replaced, removed or made now. It need not exist."""
        if self.has_writer(path):
            return REASON
        if self.is_beside_open_database(path) or self.has_writer(path + b"-shm"):
            return "a program on the host has its SQLite database open"
        return None

    def has_writer(self, path: bytes) -> bool:
        with self.lease(path) as lease:
            return lease.had_writer

    def is_beside_open_database(self, path: bytes) -> bool:
        """SQLite's files only make sense together. Even a reader writes to the `-shm`."""
        if not path.endswith(_SQLITE_SUFFIXES):
            return False
        database = path.rpartition(b"-")[0]
        return any(self.has_writer(database + suffix) for suffix in (b"", *_SQLITE_SUFFIXES))

    def lease(self, path: bytes) -> FileLease:
        try:
            status = self._host.stat(path)
        except OSError:
            return FileLease()
        if status is None or not stat.S_ISREG(status.st_mode):
            return FileLease()
        try:
            fd = self._host.open(path)
        except OSError:
            return FileLease(had_writer=(status.st_dev, status.st_ino) in self._in_proc)
        try:
            take_lease(fd, fcntl.F_RDLCK)
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError) and status.st_dev not in self._network_devices:
                return FileLease(had_writer=True)
            return FileLease(had_writer=(status.st_dev, status.st_ino) in self._in_proc)
        return FileLease(fd)

    @cached_property
    def _network_devices(self) -> set[int]:
        with open("/proc/self/mountinfo", "rb") as table:
            rows = [line.split() for line in table]
        return {
            os.makedev(*map(int, row[2].split(b":")))
            for row in rows
            if row[row.index(b"-") + 1] in _NETWORK_FILE_SYSTEMS
        }

    @cached_property
    def _in_proc(self) -> set[tuple[int, int]]:
        found: set[tuple[int, int]] = set()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):  # It has ended, or is another user's.
                found.update(_open_for_writing(pid))
                found.update(_mapped_for_writing(pid))
        return found


def _open_for_writing(pid: str) -> Iterator[tuple[int, int]]:
    for number in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{number}"
        with suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:  # The link's mode is the descriptor's.
                status = os.stat(link)
                yield status.st_dev, status.st_ino


def _mapped_for_writing(pid: str) -> Iterator[tuple[int, int]]:
    with open(f"/proc/{pid}/maps", "rb") as maps:
        for line in maps:
            _, access, _, device, inode = line.split()[:5]
            if b"w" in access and access.endswith(b"s"):
                major, minor = device.split(b":")
                yield os.makedev(int(major, 16), int(minor, 16)), int(inode)
