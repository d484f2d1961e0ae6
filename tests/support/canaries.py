"""Sockets and processes of a test's own, which a guest must not reach or leave behind."""

import contextlib
import gc
import os
import socket
import threading
from pathlib import Path

from support.scratch import python

_SEND = """
    import socket, sys
    address = sys.argv[1].replace("@", "\\0")
    try:
        if sys.argv[2] == "pair":
            client = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0]
        else:
            client = socket.socket(socket.AF_UNIX, int(sys.argv[2]))
        client.connect(address)
        client.send(b"x")
        print("sent")
    except OSError:
        print("refused")
"""


class Server:
    """A Unix socket at a path, or with no path at an abstract name."""

    def __init__(self, scratch, path=None, kind=socket.SOCK_STREAM):
        self.address = str(path or f"@chimera-test-{os.urandom(8).hex()}")
        self._socket = scratch.cleanup.enter_context(socket.socket(socket.AF_UNIX, kind))
        self._socket.bind(self.address.replace("@", "\0"))
        self._socket.setblocking(False)
        if kind != socket.SOCK_DGRAM:
            self._socket.listen()

    def probe(self, address=None, *, paired=False):
        """A command that prints `sent` or `refused`."""
        return python(_SEND, address or self.address, "pair" if paired else int(self._socket.type))

    def was_reached(self):
        try:
            if self._socket.type == socket.SOCK_DGRAM:
                self._socket.recv(1)
            else:
                self._socket.accept()[0].close()
        except BlockingIOError:
            return False
        return True


def marker():
    """A number of seconds that only this test sleeps for, which finds its processes."""
    return f"900.{int.from_bytes(os.urandom(6))}"


def sleepers(mark):
    """The pids, as the host numbers them, of `sleep MARK`."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (path / "cmdline").read_bytes() == f"sleep\0{mark}\0".encode():
                found.append(int(path.name))
    return found


def children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (path / "stat").read_bytes().rpartition(b")")[2].split()[1] == b"%d" % pid:
                found.append(int(path.name))
    return found


def descriptors(pid):
    """What a process has open. It may close any of them meanwhile."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(link))
    return sorted(found)


def held():
    """What this process holds. Compare with `<=`: an earlier test's leavings can go at any time."""
    gc.collect()
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return {*filter(os.path.lexists, links), *children(os.getpid()), *threading.enumerate()}
