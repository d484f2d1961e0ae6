"""Sees to it that no workspace outlives the worker that made it.

A lease is a file with a workspace's id as its name, which the worker keeps locked. Each worker has
a sweeper: a shell that waits for the worker's end, however that comes, and then runs this module to
discard the workspaces whose leases are free. A new worker sweeps too, for a node that died whole.
"""

import fcntl
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache

from chimera.errors import WorkspaceError
from chimera.linux import dirfd
from chimera.policy import options
from chimera.workspace.store import Store, WorkspaceDir

# Ray ends a worker's children and its process group, so the shell is neither.
_SWEEPER = 'exec 3<&0; { read -r _ <&3; exec "$@"; } &'
_ATTEMPTS = 20


def _directory(store: Store) -> bytes:
    return store.path + b"/cluster/leases"


class WorkspaceLease:
    """A new workspace, which is discarded at `close` or when this process ends."""

    def __init__(self, store: Store) -> None:
        _start_sweeper(store.path)
        os.makedirs(_directory(store), 0o700, exist_ok=True)
        self.workspace = store.create()
        """Locked, until `unlock`."""
        self._path = _directory(store) + b"/" + self.workspace.id.encode()
        try:
            self._fd = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o600)
        except BaseException:
            with self.workspace:
                self.workspace.discard()
            raise
        fcntl.flock(self._fd, fcntl.LOCK_EX)

    def unlock(self) -> None:
        fcntl.flock(self.workspace.fd, fcntl.LOCK_UN)

    def close(self) -> None:
        try:
            with self.workspace:
                _discard(self.workspace)
            os.unlink(self._path)
        finally:
            os.close(self._fd)


def _discard(workspace: WorkspaceDir) -> None:
    with suppress(WorkspaceError):  # It is gone already.
        if not workspace.try_lock(timeout=1):
            raise BlockingIOError(f"workspace {workspace.id} is in use")
        workspace.discard()


@cache
def _start_sweeper(state: bytes) -> None:
    store = Store(state)
    store.prepare()
    sweep(store)
    theirs, _held_until_exit = os.pipe()
    try:
        subprocess.run(
            ["/bin/sh", "-c", _SWEEPER, "sh", sys.executable, "-P", "-m", __name__, state],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
            check=True,
        )
    finally:
        os.close(theirs)


def sweep(store: Store) -> bool:
    """False if a workspace has resisted, as it can while its guests are being killed."""
    try:
        names = os.listdir(_directory(store))
    except FileNotFoundError:
        return True
    return all([_reclaim(store, os.fsdecode(name)) for name in names])  # noqa: C419


def _reclaim(store: Store, workspace_id: str) -> bool:
    if not options.is_id(workspace_id):
        return True
    path = _directory(store) + b"/" + workspace_id.encode()
    try:
        with open(path, "rb", 0) as lease:
            try:
                fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            if os.path.isdir(store.path_of(workspace_id)):
                with WorkspaceDir(store, workspace_id) as workspace:
                    _discard(workspace)
            with dirfd.DirCache(store.workspaces) as top:  # A removal may have been cut short.
                dirfd.remove_tree(*top.locate(b"/%s.discarded" % workspace_id.encode()))
            os.unlink(path)
    except OSError:
        return not os.path.exists(path)
    return True


if __name__ == "__main__":
    for _ in range(_ATTEMPTS):
        time.sleep(0.1)  # The worker's other descriptors may close after the pipe.
        if sweep(Store(os.fsencode(sys.argv[1]))):
            break
