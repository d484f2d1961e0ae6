"""Lets one apply or undo at a time plan and change the host, by a lock on the state directory."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from chimera.linux import dirfd
from chimera.workspace.store import Store

_SILENT_SECONDS = 2
_held: ContextVar[tuple[int, Callable[[str], None]] | None] = ContextVar("lock", default=None)


@contextmanager
def held(store: Store, say: Callable[[str], None]) -> Iterator[None]:
    """Take it before the workspace's lock, so that two applies of one workspace also wait."""
    fd = os.open(store.path, dirfd.LIST)
    token = _held.set((fd, say))
    try:
        _wait(fd, say)
        yield
    finally:
        _held.reset(token)
        fcntl.flock(fd, fcntl.LOCK_UN)  # A fork may still have the descriptor.
        os.close(fd)


@contextmanager
def released() -> Iterator[None]:
    """While the user is asked. What another apply changes meanwhile is caught at the swap."""
    held = _held.get()
    if held:
        fcntl.flock(held[0], fcntl.LOCK_UN)
    yield
    if held:
        _wait(*held)


def _wait(fd: int, say: Callable[[str], None]) -> None:
    deadline = time.monotonic() + _SILENT_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(0.01)
    say("waiting for another apply or undo to end")
    fcntl.flock(fd, fcntl.LOCK_EX)
