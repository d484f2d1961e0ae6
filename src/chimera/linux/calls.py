"""System calls that the standard library lacks. Imports ctypes, so load it on use."""

import ctypes
import errno
import os
from contextlib import suppress
from struct import pack

from chimera.linux import abi

RESOLVE_NO_MAGICLINKS = 2
RESOLVE_NO_SYMLINKS = 4
RESOLVE_BENEATH = 8
RESOLVE_IN_ROOT = 0x10
_SYNC_FILE_RANGE_WRITE = 2

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long
_FUTEX, _FUTEX_WAIT, _FUTEX_WAKE = ctypes.c_long(abi.SYSCALLS["futex"]), 0, 1


def _call(name: str, *args: int | bytes, path: bytes | None = None) -> int:
    wide = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = _syscall(ctypes.c_long(abi.SYSCALLS[name]), *wide)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), path)
    return result


def renameat2(old_directory: int, old: bytes, new_directory: int, new: bytes, flags: int) -> None:
    _call("renameat2", old_directory, old, new_directory, new, flags, path=new)


def openat2(directory: int, path: bytes, flags: int, resolve: int) -> int:
    how = abi.words(flags | os.O_CLOEXEC, 0, resolve)
    return _call("openat2", directory, path, how, len(how), path=path)


def process_vm_readv(pid: int, address: int, most: int) -> bytes:
    """Stops early at a page that cannot be read."""
    buffer = ctypes.create_string_buffer(most)
    local, remote = abi.words(ctypes.addressof(buffer), most), abi.words(address, most)
    count = _call("process_vm_readv", pid, local, 1, remote, 1, 0)
    return buffer.raw[:count]


class MemoryReader:
    """`process_vm_readv` for one thread that calls it by the thousand."""

    MOST = 1 << 16

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(self.MOST)
        self._view = memoryview(self._buffer).cast("B")
        self._local = abi.words(ctypes.addressof(self._buffer), self.MOST)
        self._read = ctypes.CDLL(None, use_errno=True).process_vm_readv
        self._one, self._none = ctypes.c_long(1), ctypes.c_long(0)

    def read(self, pid: int, address: int, most: int) -> bytes:
        remote = pack("QQ", address, most)
        count = self._read(pid, self._local, self._one, remote, self._one, self._none)
        if count < 0:
            raise OSError(ctypes.get_errno(), "cannot read a guest's memory")
        return self._view[:count].tobytes()


def process_vm_writev(pid: int, address: int, data: bytes) -> None:
    buffer = ctypes.create_string_buffer(data)
    local, remote = abi.words(ctypes.addressof(buffer), len(data)), abi.words(address, len(data))
    if _call("process_vm_writev", pid, local, 1, remote, 1, 0) < len(data):
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def syncfs(fd: int) -> None:
    _call("syncfs", fd)


def start_writeback(fd: int) -> None:
    """It is only a head start for `fsync`, which reports any failure."""
    with suppress(OSError):
        _call("sync_file_range", fd, 0, 0, _SYNC_FILE_RANGE_WRITE)


def inotify_init() -> int:
    return _call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)


def inotify_add_watch(fd: int, path: bytes, events: int) -> int:
    return _call("inotify_add_watch", fd, path, events, path=path)


def inotify_rm_watch(fd: int, watch: int) -> None:
    _call("inotify_rm_watch", fd, watch)


def connect(fd: int, address: bytes) -> None:
    _call("connect", fd, address, len(address))


def bind(fd: int, address: bytes) -> None:
    _call("bind", fd, address, len(address))


def memfd_create(name: bytes, flags: int) -> int:
    return _call("memfd_create", name, flags)


def pidfd_open(pid: int, flags: int = 0) -> int:
    return _call("pidfd_open", pid, flags)


def pidfd_getfd(process: int, fd: int) -> int:
    return _call("pidfd_getfd", process, fd, 0)


def futex_wake(address: int) -> None:
    _syscall(_FUTEX, ctypes.c_long(address), _FUTEX_WAKE, 1)


def futex_wait(address: int, expected: int, seconds: float) -> bool:
    """False if the time ran out."""
    limit = abi.words(int(seconds), int(seconds % 1 * 1e9))
    result = _syscall(_FUTEX, ctypes.c_long(address), _FUTEX_WAIT, ctypes.c_uint(expected), limit)
    return result == 0 or ctypes.get_errno() != errno.ETIMEDOUT
