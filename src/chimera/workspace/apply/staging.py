"""Makes the new versions on the host, under spare names beside their targets.

There they inherit what a file made in that directory would: its group, ACL and security label.
"""

import errno
import os
import time

from chimera import paths
from chimera.linux import dirfd
from chimera.workspace import state
from chimera.workspace.apply.acls import Acls
from chimera.workspace.apply.steps import NewEntry, Swap
from chimera.workspace.changes import Changes
from chimera.workspace.progress import Progress
from chimera.workspace.state import DIRECTORY, FILE, LINK, State
from chimera.workspace.tree import copying, user_xattrs

_SMALL = 1 << 15


class Stager:
    """Makes the entries of one swap after another."""

    def __init__(self, changes: Changes, progress: Progress) -> None:
        self._changes, self._progress = changes, progress
        self._tree, self._host = changes.tree, changes.host
        self._root = os.geteuid() == 0
        self._acls = Acls(changes)
        self._first_names: dict[tuple[int, int], tuple[bytes, State]] = {}
        self.directories: list[tuple[bytes, State]] = []
        """Those that were made. They get their attributes last, and the deepest first."""

    def stage(self, swap: Swap, spare: bytes) -> list[tuple[bytes, State]]:
        staged = []
        for piece in swap.pieces:
            self._progress.tick()
            inner = piece.path[len(swap.path) :]
            replaced = swap.old if not inner and swap.old.kind == FILE else None
            staged.append((inner, self._make(piece, spare + inner, replaced)))
        return staged

    def _make(self, piece: NewEntry, path: bytes, replaced: State | None) -> State:
        new = piece.new
        if new.kind == FILE:
            return self._link(piece, path) or self._write(piece, path, replaced)
        directory, name = self._host.locate(path)
        if new.kind == DIRECTORY:
            os.mkdir(name, 0o700, dir_fd=directory)
            xattrs = state.directory_xattrs(self._tree, piece.path)
            with dirfd.DirCache(name, directory) as made:
                place = dirfd.through_proc(made.at(paths.ROOT))
                _set_xattrs(place, xattrs)
                new = new._replace(mode=self._acls.give(place, piece.path, new, None))
            self.directories.append((path, new))
            return new._replace(inode=os.fstat(self._host.at(path)).st_ino)
        if new.kind == LINK:
            os.symlink(self._tree.readlink(piece.path), name, dir_fd=directory)
        else:
            os.mkfifo(name, 0o600, dir_fd=directory)
        set_attributes(self._host, path, new)
        return state.examined(self._host, path, state.of(self._host.stat(path)))

    def _link(self, piece: NewEntry, path: bytes) -> State | None:
        key = (piece.new.inode, piece.new.mode)
        first = self._first_names.get(key) if piece.merged is None else None
        existing = piece.twin or (first[0] if first else None)
        if existing is None:
            return None
        try:
            copying.link(self._host, existing, path)
        except OSError as error:
            if error.errno in (errno.EXDEV, errno.EPERM, errno.EMLINK):
                return None
            raise
        made = state.of(self._host.stat(path))
        if first and not piece.twin:
            return first[1]
        return state.examined(self._host, path, made, piece.path)

    def _write(self, piece: NewEntry, path: bytes, replaced: State | None) -> State:
        new = piece.new
        source = self._tree.open(piece.path)
        try:
            directory, name = self._host.locate(path)
            fd = os.open(name, dirfd.CREATE, 0o600, dir_fd=directory)
            try:
                digest = _fill(source, fd, piece)
                inherits = replaced and not self._changes.holds_xattrs
                xattrs = user_xattrs(self._on_host(piece.path) if inherits else source)
                _set_xattrs(fd, xattrs)
                if self._root:
                    os.chown(fd, new.uid, new.gid)
                os.chmod(fd, self._acls.give(fd, piece.path, new, replaced))
                # A merged file is newer than anything that was built from either side.
                mtime = new.mtime if piece.merged is None else time.time_ns()
                os.utime(fd, ns=(mtime, mtime))
                made = State(*state.of(os.fstat(fd))[:8], digest, state.hash_xattrs(xattrs))
            finally:
                os.close(fd)
        finally:
            os.close(source)
        if new.inode in self._changes.links and piece.merged is None:
            self._first_names[new.inode, new.mode] = (path, made)
        return made

    def _on_host(self, path: bytes) -> bytes:
        """A name for it that is never too long."""
        return dirfd.through_proc(*self._host.locate(path))


def set_attributes(host: dirfd.DirCache, path: bytes, new: State) -> None:
    directory, name = host.locate(path)
    if os.geteuid() == 0:
        os.chown(name, new.uid, new.gid, dir_fd=directory, follow_symlinks=False)
    os.utime(name, ns=(new.mtime, new.mtime), dir_fd=directory, follow_symlinks=False)
    if new.kind != LINK:
        dirfd.chmod_at(directory, name, new.mode)


def _fill(source: int, target: int, piece: NewEntry) -> str:
    """Returns the digest, by which `undo` knows the file again."""
    size = piece.new.size
    if piece.merged is not None or size <= _SMALL:
        content = state.read_all(source, size) if piece.merged is None else piece.merged
        dirfd.write_all(target, content)
        return state.hash_content(piece.path, content)
    copying.copy_content(source, target, size)
    return state.hash_open_file(piece.path, source, size) if size <= state.MAX_HASHED else ""


def _set_xattrs(file: int | bytes, xattrs: dict[str, bytes]) -> None:
    for name, value in xattrs.items():
        os.setxattr(file, name, value)
