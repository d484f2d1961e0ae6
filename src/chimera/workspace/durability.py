"""Gets a kept workspace to the disk, without waiting for data that others have written.

What a run changed is synced file by file. Where that would be slow, one `syncfs` does it sooner,
but also waits for everything else on the file system, so a detached process makes that call.
"""

import errno
import os
import stat
import sys
import threading
import time
from contextlib import suppress

from chimera import paths
from chimera.linux import dirfd
from chimera.workspace import manifest, store
from chimera.workspace.store import WorkspaceDir

MAX_ENTRIES = 2000
MAX_BYTES = 256 << 20
MAX_SECONDS = 1.0
"""Past any of these, the user does not wait."""
_TIMESTAMP_GRANULARITY = 2 * 10**9
_SYNCFS = "import ctypes, os, sys; os.fork() or ctypes.CDLL(None).syncfs(int(sys.argv[1]))"


def sync_manifest(workspace: WorkspaceDir) -> None:
    """Without it and the directories above it, files that a guest has synced could not be opened.

    It goes by paths, so any thread may call it, even when the workspace has been closed.
    """
    state = workspace.store
    above = (workspace.path, state.workspaces, state.names, state.path)
    for path in (paths.join(workspace.path, manifest.FILE), *above):
        _sync_and_close(os.open(path, os.O_RDONLY))


def sync_manifest_soon(workspace: WorkspaceDir) -> None:
    """In a thread, since a disk that a guest keeps busy can take seconds."""

    def sync() -> None:
        with suppress(OSError):  # The end of the run tries again, and reports it.
            sync_manifest(workspace)

    try:
        threading.Thread(target=sync, daemon=True).start()
    except RuntimeError:
        sync()


def flush(workspace: WorkspaceDir, since: int) -> None:
    """Sync the records, and the entries of the tree that changed after `since`, in nanoseconds."""
    with dirfd.DirCache(b".", workspace.fd) as top:
        try:
            changed = _changed(top, since - _TIMESTAMP_GRANULARITY)
            is_synced = changed is not None and _sync_in_time(top, changed)
        except PermissionError:  # The guest left something unreadable.
            is_synced = False
        if not is_synced:
            for path in _records(top):
                _sync_and_close(top.open(path))
    sync_manifest(workspace)
    if not is_synced:
        _start_syncfs(workspace)


def _records(top: dirfd.DirCache) -> list[bytes]:
    found = {b"/" + name: top.stat(b"/" + name) for name in top.names(paths.ROOT)}
    return [path for path, status in found.items() if status and stat.S_ISREG(status.st_mode)]


def _changed(top: dirfd.DirCache, since: int) -> list[bytes] | None:
    """Files and then directories, or None if there is too much. Other entries go with their
    directory."""
    files, pending, size = _records(top), [b"/" + store.TREE], 0
    changed_directories = pending.copy()
    while pending:
        directory = pending.pop()
        fd = top.at(directory)
        for name in dirfd.names_in(fd):
            status = os.stat(name, dir_fd=fd, follow_symlinks=False)
            is_changed = status.st_ctime_ns >= since
            if stat.S_ISDIR(status.st_mode):
                pending.append(paths.join(directory, name))
                if is_changed:
                    changed_directories.append(pending[-1])
            elif is_changed and stat.S_ISREG(status.st_mode):
                files.append(paths.join(directory, name))
                size += status.st_blocks * 512
            if len(files) + len(changed_directories) > MAX_ENTRIES or size > MAX_BYTES:
                return None
    return files + changed_directories[::-1]


def _sync_in_time(top: dirfd.DirCache, changed: list[bytes]) -> bool:
    """Once all the writing has begun, the files share one commit of the file system's journal."""
    from chimera.linux import calls

    deadline = time.monotonic() + MAX_SECONDS
    for act in (calls.start_writeback, _fsync):
        for path in changed:
            if time.monotonic() > deadline:
                return False
            fd = top.open(path)
            try:
                act(fd)
            finally:
                os.close(fd)
    return True


def _fsync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a directory.
            raise


def _sync_and_close(fd: int) -> None:
    try:
        _fsync(fd)
    finally:
        os.close(fd)


def _start_syncfs(workspace: WorkspaceDir) -> None:
    """The process has none of the caller's descriptors, and not the workspace's lock."""
    import subprocess

    from chimera.linux import calls

    fd = os.open(workspace.store.workspaces, dirfd.LIST)
    try:
        subprocess.run(
            [sys.executable or "", "-I", "-S", "-c", _SYNCFS, str(fd)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[fd],
            cwd="/",
            start_new_session=True,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        calls.syncfs(fd)
    finally:
        os.close(fd)
