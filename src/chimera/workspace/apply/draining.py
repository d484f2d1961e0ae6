"""Moves a folder entry by entry, where it cannot be renamed.

On a container's overlay root, a folder from the image gives EXDEV, though each file in it moves.
Nothing is copied or deleted here, so a move that was cut short can be made again, either way.
"""

from __future__ import annotations

import os
import stat

from chimera import paths
from chimera.linux import abi, calls, folders
from chimera.linux.folders import Folders
from chimera.workspace import copying


def drain(host: Folders, top: bytes, into: bytes, *, back: bool = False) -> None:
    """With `back`, folders that `into` still has keep their own attributes."""
    pending: list[tuple[bytes, bytes, os.stat_result | None, bool]] = [(top, into, None, False)]
    while pending:
        source, target, status, is_new = pending.pop()
        if status is None:
            status = os.fstat(host.at(source))
            host.chmod(source, stat.S_IMODE(status.st_mode) | 0o700)
            is_new = not host.stat(target)
            if is_new:
                folder, name = host.locate(target)
                os.mkdir(name, 0o700, dir_fd=folder)
        inner = _move_files(host, source, target)
        if inner:
            pending.append((source, target, status, is_new))
            pending += [(paths.join(source, n), paths.join(target, n), None, False) for n in inner]
            continue
        if is_new or not back:
            copying.imitate_folder(host, source, target, status)
        folder, name = host.locate(source)
        os.rmdir(name, dir_fd=folder)
        host.forget(source)
    host.forget(into)


def _move_files(host: Folders, source: bytes, target: bytes) -> list[bytes]:
    """Returns the names of the folders, which stay."""
    inner = []
    above = os.dup(host.at(source))
    try:
        for name in folders.names_in(above):
            if stat.S_ISDIR(os.lstat(name, dir_fd=above).st_mode):
                inner.append(name)
            else:
                calls.renameat2(above, name, host.at(target), name, abi.RENAME_NOREPLACE)
    finally:
        os.close(above)
    return inner
