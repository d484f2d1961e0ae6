"""Copies that the guest never changed, and that must not shadow the host's later edits.

Watching or touching a file copies it up, and `git status` writes a new index. Between runs such a
copy is removed once the host has moved on. Under a running guest it is given the host's content
in place, so that a watch on it stays and reports the edit.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from chimera import paths
from chimera.linux import dirfd
from chimera.workspace import gitindex, pins, state
from chimera.workspace.bases import Bases
from chimera.workspace.state import ABSENT, DIRECTORY, FILE, LINK, State
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree, substitutes, user_xattrs
from chimera.workspace.writers import take_lease

MAX_REFRESHED_SIZE = 32 << 20


def drop(workspace: WorkspaceDir) -> None:
    """Call with the lock, before a run, once the last run's bases are all recorded."""
    with (
        Tree(workspace) as tree,
        pins.lower(workspace.fd) as host,
        closing(Bases(workspace)) as bases,
    ):
        hidden, dropped, size = frozenset(workspace.manifest.hidden), [], 0
        for path in sorted(bases.records, reverse=True):
            base = bases.records[path]
            if base.kind not in (FILE, LINK, DIRECTORY) or base.rest or path == paths.ROOT:
                continue
            with suppress(PermissionError):
                copy = unchanged_copy(tree, path, base)
                if copy and not paths.enclosing(path, hidden) and _may_go(host, path, copy, base):
                    remove(tree, path, copy)
                    dropped.append(path)
                    size += copy.size if copy.kind == FILE else 0
        if dropped:
            bases.remove(dropped)
            described = workspace.manifest
            left = described._replace(
                entries=described.entries - len(dropped), size=described.size - size
            )
            workspace.save(left, sync=True)


def unchanged_copy(tree: Tree, path: bytes, base: State) -> State | None:
    """The tree's entry, if the guest would see its base without it."""
    status = tree.stat(path)
    copy = state.in_tree(tree, status) if status else state.NOTHING
    if status is None or copy.kind != base.kind or not state.same_attributes(copy, base):
        return None
    if copy.kind == DIRECTORY:
        if tree.names(path) or tree.is_opaque(path):
            return None
    elif status.st_nlink > 1 or (copy.size != base.size and not gitindex.is_index(path)):
        return None
    copy = state.examined(tree, path, copy)
    if not state.holds_xattrs(tree):
        copy = copy._replace(xattrs=base.xattrs)
    return copy if state.same(copy, base) and not tree.replaced(paths.parent(path)) else None


def _may_go(host: dirfd.DirCache, path: bytes, copy: State, base: State) -> bool:
    """A time that the guest set stays for as long as the host's file does, since make reads it."""
    now = state.of(host.stat(path))
    if copy.kind == DIRECTORY:
        return not state.same(state.examined(host, path, now), base)
    if copy.mtime == now.mtime or gitindex.is_index(path):
        return True
    return not state.is_still(host, path, now, base)


def remove(tree: Tree, path: bytes, copy: State) -> None:
    """The directory keeps its times."""
    directory, name = paths.split(path)
    fd = tree.writable(directory)
    before = os.fstat(fd)
    if copy.kind == DIRECTORY:
        os.rmdir(name, dir_fd=fd)
    else:
        os.unlink(name, dir_fd=fd)
    os.utime(b".", ns=(before.st_atime_ns, before.st_mtime_ns), dir_fd=fd)
    tree.forget(path)


def refresh(
    tree: Tree, host: dirfd.DirCache, bases: Bases, path: bytes, base: State, *, may_remove: bool
) -> bool:
    """Have a running guest see the host's file, if its copy is unchanged. Returns whether it did.

    Raises BlockingIOError if that has to wait.
    """
    now = state.of(host.stat(path))
    if base.kind == DIRECTORY and now.kind != DIRECTORY:
        if not may_remove:
            raise BlockingIOError
        if copy := unchanged_copy(tree, path, base):
            remove(tree, path, copy)
            bases.remove([path])
        return copy is not None
    is_index = gitindex.is_index(path)
    copy = unchanged_copy(tree, path, base) if base.kind == FILE else None
    if copy is None or state.is_still(host, path, now, base):
        return False
    if now.kind != ABSENT and copy.ctime > now.ctime and not is_index:
        return False  # The guest may have put the old content back on purpose.
    is_rewritten = now.kind == FILE and max(now.size, copy.size) <= MAX_REFRESHED_SIZE
    if not (is_rewritten or may_remove) or (is_index and tree.stat(path + b".lock")):
        raise BlockingIOError
    with _leased(tree, path, copy, os.O_RDWR if is_rewritten else os.O_RDONLY) as fd:
        if not is_rewritten:
            remove(tree, path, copy)
            bases.remove([path])
            return True
        later, content, xattrs = _read_whole(host, path)
        if is_index:  # git reads it anew each time, under its lock.
            bases.add(path, later)
        else:
            bases.add_revision(path, base, bases.with_copy(path, later, content))
            bases.add(path, state.UNPROVEN)
        bases.save()
        _overwrite(fd, copy, later, content, xattrs)
    return True


def refresh_marked_index(tree: Tree, host: dirfd.DirCache, bases: Bases, path: bytes) -> bool:
    """As `refresh`, for an index that is one of the run's `substitutes`."""
    listed = substitutes.announced(tree.workspace)
    substitute, now = listed[path], state.of(host.stat(path))
    if not substitute.marks or substitute.is_guests or now.kind != FILE:
        return False
    if state.is_still(host, path, now, bases.of(path)):
        return False
    if tree.stat(path + b".lock"):
        raise BlockingIOError
    copy = state.of(tree.stat(path))
    if path not in substitutes.untouched(tree):
        return False

    def shared(name: bytes) -> bytes:
        return substitutes.beside(path, name, tree)

    with _leased(tree, path, copy, os.O_RDWR) as fd:
        later, content, xattrs = _read_whole(host, path)
        marked, marks = gitindex.mark(content, substitute.marks, shared)
        if not marks:
            return False  # Without any, it could not be told from a blanked file.
        digest = substitutes.digest(gitindex.unmark(content, {}, shared))
        bases.add(path, later)
        bases.save()
        substitutes.announce(
            tree.workspace, {**listed, path: substitute._replace(digest=digest, marks=marks)}
        )
        _overwrite(fd, copy, later, marked, xattrs)
    return True


@contextmanager
def _leased(tree: Tree, path: bytes, copy: State, access: int) -> Iterator[int]:
    """A lease is refused while a guest has the file open, and makes one wait that opens it now."""
    directory, name = tree.locate(path)
    with open(os.open(name, dirfd.READ | access, dir_fd=directory), "rb", 0) as file:
        take_lease(file.fileno(), fcntl.F_WRLCK)
        if state.of(os.fstat(file.fileno()))[:6] != copy[:6]:
            raise BlockingIOError
        yield file.fileno()


def _read_whole(host: dirfd.DirCache, path: bytes) -> tuple[State, bytes, dict[str, bytes]]:
    with open(host.open(path), "rb", 0) as file:
        now = state.of(os.fstat(file.fileno()))
        if now.kind != FILE or now.size > MAX_REFRESHED_SIZE:
            raise BlockingIOError
        content, xattrs = state.read_all(file.fileno(), now.size), user_xattrs(file.fileno())
        if state.of(os.fstat(file.fileno())) != now or len(content) != now.size:
            raise BlockingIOError
    digest = state.hash_content(path, content)
    return now._replace(digest=digest, xattrs=state.hash_xattrs(xattrs)), content, xattrs


def _overwrite(
    fd: int, copy: State, later: State, content: bytes, xattrs: dict[str, bytes]
) -> None:
    before = state.read_all(fd, copy.size)
    try:
        _fill(fd, content)
    except OSError:
        _fill(fd, before)  # On a full disk, its own blocks are still there for that.
        raise
    for name in user_xattrs(fd).keys() - xattrs.keys():
        os.removexattr(fd, name)
    for name, value in xattrs.items():
        os.setxattr(fd, name, value)
    if os.geteuid() == 0:
        os.chown(fd, later.uid, later.gid)
    os.chmod(fd, later.mode)
    os.utime(fd, ns=(later.mtime, later.mtime))


def _fill(fd: int, content: bytes) -> None:
    os.lseek(fd, 0, os.SEEK_SET)
    dirfd.write_all(fd, content)
    os.ftruncate(fd, len(content))
