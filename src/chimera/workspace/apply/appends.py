"""Carries over what a host program appended to an applied file, when the old version goes back."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from chimera.linux import dirfd
from chimera.linux.dirfd import DirCache
from chimera.workspace import state, writers
from chimera.workspace.state import FILE, State

MAX_SIZE = 64 << 20
_LEASE_TIMEOUT = 1.0


def is_only_appended(host: DirCache, path: bytes, staged: State, known_as: bytes) -> bool:
    """Whether `path` is the staged file itself, with nothing changed but perhaps its end."""
    status = host.stat(path)
    now = state.of(status)
    if not status or status.st_nlink != 1 or not state.same_attributes(now, staged):
        return False
    if (now.kind, now.inode) != (FILE, staged.inode) or not staged.size <= now.size <= MAX_SIZE:
        return False
    try:
        start = state.read_file(host, path, staged.size)[: staged.size]
    except OSError:
        return False
    return state.hash_content(known_as, start) == staged.digest


@contextmanager
def target(host: DirCache, path: bytes) -> Iterator[int | None]:
    """Opens a file for appending. Where it can, it makes others wait, so that order is kept."""
    fd = _open(host, path, os.O_WRONLY | os.O_APPEND)
    try:
        if fd is not None:
            with suppress(OSError):
                writers.take_lease(fd, fcntl.F_WRLCK)
        yield fd
    finally:
        if fd is not None:
            os.close(fd)


def move(host: DirCache, spare: bytes, staged: State, known_as: bytes, into: int) -> None:
    """Afterwards `spare` is as it was staged, unless a program keeps it open or rewrote it."""
    fd = _open(host, spare, os.O_RDWR)
    if fd is None:
        return
    try:
        if not _await_lease(fd) or (size := os.fstat(fd).st_size) > MAX_SIZE:
            return
        content = state.read_all(fd, size)
        if size > staged.size:
            if state.hash_content(known_as, content[: staged.size]) == staged.digest:
                dirfd.write_all(into, content[staged.size :])
                os.fsync(into)
                os.ftruncate(fd, staged.size)
    finally:
        os.close(fd)


def _open(host: DirCache, path: bytes, access: int) -> int | None:
    try:
        if state.of(host.stat(path)).kind != FILE:
            return None
        directory, name = host.locate(path)
        return os.open(name, access | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
    except OSError:
        return None


def _await_lease(fd: int) -> bool:
    deadline = time.monotonic() + _LEASE_TIMEOUT
    while True:
        try:
            writers.take_lease(fd, fcntl.F_WRLCK)
        except OSError as error:
            if not isinstance(error, BlockingIOError) or time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        else:
            return True
