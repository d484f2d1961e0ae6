"""Resolves a path in a view that this process cannot simply walk."""

import errno
import os
from collections.abc import Callable

from chimera import paths

_MAX_LINKS = 40


def resolve(path: bytes, target_of: Callable[[bytes], bytes | None]) -> bytes:
    """`path` without dots and symlinks.

    `target_of` is given paths whose directory is resolved. It returns None for what is no symlink,
    and raises OSError for what is missing.
    """
    done, links = paths.ROOT, 0
    pending = path.split(b"/")[::-1]
    while pending:
        name = pending.pop()
        if name in (b"", b".", b".."):
            done = paths.parent(done) if name == b".." else done
            continue
        target = target_of(paths.join(done, name))
        if target is None:
            done = paths.join(done, name)
            continue
        if (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        if done.startswith(b"/proc/") and target.endswith(b" (deleted)") and not pending:
            return target  # A memfd's name is the guest's choice, dots and all.
        done = paths.ROOT if target.startswith(b"/") else done
        pending += target.split(b"/")[::-1]
    return done


def target(path: bytes, root: int | None = None) -> bytes | None:
    """A `target_of` for the directory `root`, or for this process's own."""
    try:
        return os.readlink(path if root is None else b"." + path, dir_fd=root)
    except OSError as error:
        if error.errno == errno.EINVAL:
            return None
        raise
