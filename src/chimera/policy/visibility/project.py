"""Finds the project around a directory, and the parts of its git repository that lie elsewhere.

A guest can write any file in the project, and the user may apply that. So a pointer in there is
believed only if what it leads to points back.
"""

import os

from chimera import paths
from chimera.linux import host

MAX_WORK_TREES = 1000
_MAX_POINTER_SIZE = 1 << 20


def find(cwd: bytes, home: bytes) -> bytes:
    """The git work tree around `cwd`, or else `cwd`. One that holds all of home does not count."""
    for directory in (cwd, *paths.ancestors(cwd)):
        if paths.within(home, directory):
            break
        if os.access(paths.join(directory, b".git"), os.F_OK):
            return directory
    return cwd


def repository(project: bytes, home: bytes) -> tuple[bytes, ...]:
    """The project's git directory and its other work trees, as far as they lie outside it."""
    common = common_directory(project)
    if common is None:
        return ()
    found = [common, *_linked_work_trees(common)]
    if paths.split(common)[1] == b".git":
        found.append(paths.parent(common))
    outside = {p for p in found if not paths.within(p, project) and not paths.within(home, p)}
    return tuple(sorted(p for p in outside if not paths.enclosing(paths.parent(p), outside)))


def common_directory(project: bytes) -> bytes | None:
    """Where the objects and references lie: see gitrepository-layout(5)."""
    entry = paths.join(project, b".git")
    if os.path.isdir(entry):
        return None if os.path.islink(entry) else entry
    own = _target(entry, b"gitdir: ")
    if own is None or paths.within(own, project):
        return None
    if paths.split(paths.parent(own))[1] == b"worktrees":
        if _target(paths.join(own, b"gitdir"), b"") == entry:
            return paths.parent(paths.parent(own))
    return own if project in _configured_work_trees(own) else None


def _linked_work_trees(common: bytes) -> list[bytes]:
    directory = paths.join(common, b"worktrees")
    if not os.path.isdir(directory) or os.path.islink(directory):
        return []
    try:
        names = sorted(os.listdir(directory))[:MAX_WORK_TREES]
    except OSError:
        return []
    found = []
    for own in (paths.join(directory, name) for name in names):
        entry = _target(paths.join(own, b"gitdir"), b"")
        if entry and paths.split(entry)[1] == b".git" and _target(entry, b"gitdir: ") == own:
            found.append(paths.parent(entry))
    return found


def _configured_work_trees(git_directory: bytes) -> list[bytes]:
    """`core.worktree`, by which a submodule's git directory points back."""
    found = []
    for name in (b"config", b"config.worktree"):
        for line in _read(paths.join(git_directory, name)).splitlines():
            key, _, value = line.partition(b"=")
            if key.strip().lower() == b"worktree":
                work_tree = os.path.join(git_directory, value.strip().strip(b'"'))
                found.append(os.path.realpath(work_tree))
    return found


def _target(file: bytes, prefix: bytes) -> bytes | None:
    """The real path that a file of one line names."""
    line = _read(file).rstrip(b"\r\n")
    if not line.startswith(prefix) or line == prefix:
        return None
    return os.path.realpath(os.path.join(paths.parent(file), line[len(prefix) :]))


def _read(file: bytes) -> bytes:
    """Nothing for a symlink, and for what git could not have written."""
    try:
        if not os.path.isfile(file) or os.path.getsize(file) > _MAX_POINTER_SIZE:
            return b""
        content = host.read(file)
    except OSError:
        return b""
    return b"" if b"\0" in content else content
