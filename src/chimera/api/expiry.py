"""Empties old entries out of the trash after a run, with nobody waiting for that."""

import os
import time

from chimera.errors import ChimeraError
from chimera.workspace.store import Store

_INTERVAL = 3600


def expire_trash_in_background() -> None:
    """Only for a process that is about to exit. Most calls cost one `stat`."""
    store = Store()
    try:
        if abs(time.time() - os.stat(store.trash).st_mtime) < _INTERVAL:
            return
        os.utime(store.trash)
        if os.fork():
            return
    except OSError:
        return
    try:
        os.setsid()
        os.chdir("/")
        # Whoever reads the run's output waits until the last copy of the pipe is closed.
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(nothing, fd)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        os.nice(19)
        from chimera.workspace import trash

        trash.expire(store)
        store.sweep()
    except (ChimeraError, OSError):
        pass  # The next `rm` or `prune` tries again.
    finally:
        os._exit(0)
