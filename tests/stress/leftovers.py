"""Finds the processes, mounts, descriptors and locks that sandboxes have left."""

import contextlib
import ctypes
import fcntl
import os
import signal
import time
from pathlib import Path

from support import canaries

_SET_CHILD_SUBREAPER = 36
_PATIENCE = 60


def adopt_orphans():
    """From now on no descendant can get out of this process's sight."""
    assert ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def processes():
    """The descendants that do not end by themselves. They are then killed."""
    deadline = time.monotonic() + _PATIENCE
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)
    left = []
    while pids := canaries.children(os.getpid()):
        for pid in pids:
            left.append(Path(f"/proc/{pid}/stat").read_text()[:60])
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return left


def described(top):
    """The state, CPU ticks and place in the kernel of each thread of `top` and its descendants."""
    lines, pending = [], [top]
    for pid in pending:
        pending += canaries.children(pid)
        for thread in Path(f"/proc/{pid}/task").glob("*"):
            with contextlib.suppress(OSError):
                name, _, rest = (thread / "stat").read_text().rpartition(")")
                state, *numbers = rest.split()
                lines.append(f"{name}) {state} {numbers[10:12]} {(thread / 'wchan').read_text()}")
    return "\n".join(lines)


def references(directory):
    """The mounts and descriptors, of any process of this user's, that name `directory`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            lines = canaries.descriptors(process.name)
            lines += (process / "mountinfo").read_text(errors="replace").splitlines()
            found += [(process.name, line) for line in lines if f"{directory}/" in line]
    return found


def is_locked(directory):
    fd = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False
