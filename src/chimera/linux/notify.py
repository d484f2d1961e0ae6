"""The listening end of a seccomp filter: see seccomp_unotify(2)."""

import fcntl
import os
from contextlib import suppress
from struct import pack, unpack
from typing import NamedTuple

from chimera.linux import abi

_RECV = 0xC0502100
_SEND = 0xC0182101
_ID_VALID = 0x40082102
_ADDFD = 0x40182103
_SET_FLAGS = 0x40082104
_FLAG_CONTINUE = 1
_SYNC_WAKE_UP = 1
_UNTAGGED = (1 << 56) - 1


class Notification(NamedTuple):
    """A system call that waits for the listener's answer."""

    id: int
    thread: int
    number: int
    args: tuple[int, ...]


class Listener:
    """Receives and answers notifications. Every answer tolerates a caller that has been killed."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        with suppress(OSError):  # Before Linux 6.6 a notification just takes a little longer.
            fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)

    def receive(self) -> Notification | None:
        buffer = bytearray(80)
        try:
            fcntl.ioctl(self.fd, _RECV, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        fields = unpack("QIIiIQ6Q", buffer)
        return Notification(fields[0], fields[1], fields[3], fields[6:])

    def is_waiting(self, call: Notification) -> bool:
        """Whether the thread id still means the caller. Ask after a read, and before a write."""
        return self._request(_ID_VALID, pack("Q", call.id))

    def proceed(self, call: Notification) -> bool:
        """Let the kernel run the call. The guest can still change what its pointers point to.

        Returns what `is_waiting` would have.
        """
        return self._request(_SEND, pack("QqiI", call.id, 0, 0, _FLAG_CONTINUE))

    def answer(self, call: Notification, result: int) -> None:
        """Finish the call with a value, or with a negated errno."""
        self._request(_SEND, pack("QqiI", call.id, max(result, 0), min(result, 0), 0))

    def install(self, call: Notification, fd: int, flags: int) -> int:
        """Give the caller a copy of `fd`, and return its number there."""
        request = bytearray(pack("QIIII", call.id, 0, fd, 0, flags))
        while True:
            try:
                return int(fcntl.ioctl(self.fd, _ADDFD, request))
            except InterruptedError:  # The kernel has withdrawn the request.
                continue

    def _request(self, request: int, argument: bytes) -> bool:
        while True:
            try:
                fcntl.ioctl(self.fd, request, argument)
            except InterruptedError:
                continue
            except FileNotFoundError:
                return False
            return True


def read_memory(call: Notification, address: int, most: int) -> bytes:
    """It stops at a page that cannot be read. Raises OSError if that is the first."""
    address &= _UNTAGGED
    try:
        fd = os.open(b"/proc/%d/mem" % call.thread, os.O_RDONLY)
    except PermissionError:  # The file is root's if the caller has made itself undumpable.
        from chimera.linux import calls

        return calls.process_vm_readv(call.thread, address, most)
    try:
        return os.pread(fd, most, address)
    finally:
        os.close(fd)


def read_path(call: Notification, address: int) -> bytes:
    return read_memory(call, address, abi.PATH_MAX).partition(b"\0")[0]


def write_memory(call: Notification, address: int, data: bytes) -> None:
    """Unlike a write to /proc/PID/mem, this fails on a read-only page as the call itself would."""
    from chimera.linux import calls

    calls.process_vm_writev(call.thread, address & _UNTAGGED, data)
