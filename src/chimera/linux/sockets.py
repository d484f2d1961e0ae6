"""Finds the host's Unix sockets below some directories, without walking those."""

import os
import stat

from chimera import paths
from chimera.linux import host


def below(tops: tuple[bytes, ...]) -> list[bytes]:
    """The kernel lists each socket by the name that it was bound to.

    That name may be relative to some process's working directory, and servers such as ssh bind
    under a draft name and then move it. So every directory that a name could mean is searched.
    """
    rows = host.read(b"/proc/net/unix").split(b"\n")
    names = [b"".join(row.split(None, 7)[7:]) for row in rows]
    parents = {os.path.dirname(name) for name in names[1:] if name and not name.startswith(b"@")}
    relative = not all(directory.startswith(b"/") for directory in parents)
    starts = {*tops, *(_working_directories() if relative else ())}
    directories = {os.path.join(start, directory) for start in starts for directory in parents}
    return sorted(
        path
        for directory in {*tops, *map(os.path.realpath, directories)}
        if paths.enclosing(directory, tops)
        for path in _sockets_in(directory)
    )


def _working_directories() -> set[bytes]:
    found = set()
    for name in filter(bytes.isdigit, os.listdir(b"/proc")):
        try:
            found.add(os.readlink(b"/proc/%s/cwd" % name))
        except OSError:
            continue
    return found


def _sockets_in(directory: bytes) -> list[bytes]:
    try:
        with os.scandir(directory) as entries:
            odd = [e.path for e in entries if not (e.is_symlink() or e.is_file() or e.is_dir())]
    except OSError:
        return []
    return [path for path in odd if _is_socket(path)]


def _is_socket(path: bytes) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:
        return False


def is_unix_socket(fd: int) -> bool:
    try:
        return os.getxattr(fd, "system.sockprotoname").startswith(b"UNIX")
    except OSError:
        return False
