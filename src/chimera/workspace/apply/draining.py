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

_MODES = b".modes"


def drain(host: Folders, top: bytes, into: bytes) -> None:
    """Call `finish` once `into` has its final name."""
    _drain(host, top, into, into + _MODES)


def finish(host: Folders, into: bytes) -> None:
    folders.remove_tree(*host.locate(into + _MODES))


def put_back(host: Folders, top: bytes, into: bytes) -> None:
    """Take back what there is of a `drain`."""
    if host.stat(into):
        _drain(host, into, top, None)
    if not host.stat(into + _MODES):
        return
    with open(host.open(into + _MODES), "rb") as notes:
        lent = [note.split(b" ", 1) for note in notes.read().split(b"\0")[:-1]]
    for mode, path in reversed(lent):
        status = host.stat(path) if paths.is_normal(path) and paths.within(path, top) else None
        if status and stat.S_ISDIR(status.st_mode):
            host.chmod(path, int(mode, 8))
    finish(host, into)


def _open_up(host: Folders, path: bytes, mode: int, notes: bytes | None) -> None:
    if mode & 0o700 == 0o700:
        return
    if notes:
        folder, name = host.locate(notes)
        fd = os.open(
            name, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder
        )
        try:
            folders.write_all(fd, b"%o %s\0" % (mode, path))
        finally:
            os.close(fd)
    host.chmod(path, mode | 0o700)


def _drain(host: Folders, top: bytes, into: bytes, notes: bytes | None) -> None:
    """`notes` gets the mode of each folder that is opened up. Without, this is the way back."""
    pending: list[tuple[bytes, bytes, os.stat_result | None, bool]] = [(top, into, None, False)]
    while pending:
        source, target, status, is_new = pending.pop()
        if status is None:
            status = os.fstat(host.at(source))
            _open_up(host, source, stat.S_IMODE(status.st_mode), notes)
            is_new = not host.stat(target)
            if is_new:
                folder, name = host.locate(target)
                os.mkdir(name, 0o700, dir_fd=folder)
        inner = _move_files(host, source, target)
        if inner:
            pending.append((source, target, status, is_new))
            pending += [(paths.join(source, n), paths.join(target, n), None, False) for n in inner]
            continue
        if is_new:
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
