"""Closing descriptors without waiting for what their last close sets off.

Closing an inotify instance waits out a grace period of about 10 ms. The last close of a removed
directory frees its block, which on some disks is a synchronous discard. Nobody needs either result.
"""

import os
import socket
from struct import pack


def close(fds: list[int]) -> None:
    """The numbers are free on return. The kernel lets go of the files a moment later.

    They are sent, with a socket, to that same socket. Nothing can ever receive them, so the
    kernel's collector of such cycles does the closing, and no thread or process is left behind.
    """
    try:
        sender, receiver = socket.socketpair()
        try:
            rights = pack(f"{1 + len(fds)}i", receiver.fileno(), *fds)
            sender.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
        finally:
            receiver.close()
            while fds:
                os.close(fds.pop())
            sender.close()  # Last, since this is what wakes the collector.
    except OSError:
        while fds:
            os.close(fds.pop())
