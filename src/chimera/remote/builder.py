"""Builds a new workspace from entries that came from elsewhere.

Nothing is made through a symlink or outside the workspace. Devices, setuid bits, the policy's
grants and xattrs other than the user's and ACLs do not come in. A flaw in the input is a
ValueError.
"""

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager

from chimera import paths, text
from chimera.errors import WorkspaceError
from chimera.linux import dirfd, host
from chimera.remote.entries import DIRECTORIES, HARD_LINK, NO_OWNER, OPAQUE, PortableEntry
from chimera.workspace import bases, state, view
from chimera.workspace.archive import foreign
from chimera.workspace.archive.reader import MAX_APPARENT_SIZE, MAX_BYTES, MAX_ENTRIES, MAX_PATH
from chimera.workspace.manifest import Manifest
from chimera.workspace.progress import Progress
from chimera.workspace.state import DELETED, DIRECTORY, FIFO, FILE, LINK, State
from chimera.workspace.store import Store, WorkspaceDir
from chimera.workspace.tree import ACCESS_ACL, OWN_XATTRS, Tree, permissions
from chimera.workspace.tree.copying import link

MAX_LIST_SIZE = 1 << 30
"""Bytes of entries, of bases, and of events."""
_MAX_PARENTS_SIZE = 256 << 20


@contextmanager
def new_workspace(
    store: Store, name: str | None, doing: str, *, unseen: bool = False
) -> Iterator[WorkspaceDir]:
    """Locked. It is gone again if the block fails, and otherwise stays open for the caller.

    Nobody else can find it before the block's end, or with `unseen` at all.
    """
    if name and (holder := store.holder(name)):
        raise WorkspaceError(f"the name {name} is taken by workspace {holder}; choose another")
    with store.building() as new, view.explained(doing):
        yield new
        if not unseen:
            new.reveal(name)


def check_amounts(entries: int, content: int) -> None:
    if entries > MAX_ENTRIES:
        raise ValueError(f"it has more than {MAX_ENTRIES:,} entries")
    if content > MAX_BYTES:
        raise ValueError(f"it holds more than {MAX_BYTES >> 30} GiB")


def check_path(path: bytes) -> None:
    if path == paths.ROOT or len(path) > MAX_PATH or not paths.is_normal(path):
        raise ValueError(f"{text.quote(path[:200])} has no place in a workspace")


def like_host(top: dirfd.DirCache, path: bytes) -> tuple[PortableEntry, State] | None:
    """A directory that stands for the host's and changes nothing, with its base."""
    try:
        status = top.stat(path)
    except PermissionError:
        return None
    if not status or state.of(status).kind != DIRECTORY:
        return None
    try:
        xattrs = state.directory_xattrs(top, path)
    except PermissionError:
        xattrs = {}
    mode, now = permissions.effective_mode(path, status), state.of(status)
    entry = PortableEntry(path, DIRECTORY, mode, now.mtime, now.uid, now.gid, xattrs=xattrs)
    return entry, now._replace(mode=mode, xattrs=state.hash_xattrs(xattrs))


def add_parents(entries: dict[bytes, PortableEntry], records: dict[bytes, State]) -> None:
    """Add the directories that are missing above the entries."""
    budget = _MAX_PARENTS_SIZE
    with dirfd.DirCache(paths.ROOT) as top:
        for path in list(entries):
            while (path := paths.parent(path)) != paths.ROOT and path not in entries:
                budget -= len(path) + 256
                if budget < 0:
                    raise ValueError("its paths lead through too many directories")
                if found := like_host(top, path):
                    entries[path], records[path] = found
                else:
                    entries[path] = PortableEntry(path, DIRECTORY, 0o755, time.time_ns())
                    records[path] = unproven(top, path)


def unproven(top: dirfd.DirCache, path: bytes) -> State:
    """The base of a path that came without one. Only an addition can do no harm."""
    try:
        return state.UNPROVEN if top.stat(path) else state.NOTHING
    except PermissionError:
        return state.UNPROVEN


class WorkspaceBuilder:
    """Fills a new tree. Call `lay_out`, then `write` for each piece of content, then `finish`."""

    def __init__(
        self, new: WorkspaceDir, entries: dict[bytes, PortableEntry], progress: Progress
    ) -> None:
        self._new, self._entries, self._progress = new, entries, progress
        self._order = sorted(entries)
        self._local = foreign.local_whiteout_format(new)
        self._tree = Tree(new, described=self._local)
        self._host = dirfd.DirCache(paths.ROOT)
        self._is_root = os.geteuid() == 0
        self._open: tuple[bytes, int] | None = None

    def close(self) -> None:
        self._close_file()
        self._host.close()
        self._tree.close()

    def lay_out(self, content: int) -> None:
        """Make every entry, with files as holes. `content` is how many bytes will follow."""
        check_amounts(len(self._entries), content)
        disk = os.statvfs(self._new.fd)
        if disk.f_blocks and content > disk.f_bavail * disk.f_frsize:
            raise OSError(
                errno.ENOSPC, f"it needs {text.size(content)}, which is more than is free"
            )
        self._progress.begin("making entries", len(self._order))
        for entry in self._entries.values():
            self._check(entry)
        for path in self._order:
            self._progress.tick()
            self._make(self._entries[path])
        for entry in self._entries.values():
            if entry.kind == HARD_LINK:
                link(self._tree, entry.target, entry.path)

    def _check(self, entry: PortableEntry) -> None:
        check_path(entry.path)
        above = self._entries.get(paths.parent(entry.path))
        first = self._entries.get(entry.target)
        owners = entry[4:6]
        if paths.parent(entry.path) != paths.ROOT and not (above and above.kind in DIRECTORIES):
            flaw = "is not in a directory"
        elif entry.kind == HARD_LINK and not (first and first.kind == FILE):
            flaw = "is a link to no file"
        elif entry.kind == LINK and (not 0 < len(entry.target) < 4096 or b"\0" in entry.target):
            flaw = "is a symlink with an impossible target"
        elif not 0 <= entry.size <= MAX_APPARENT_SIZE:
            flaw = f"is larger than {text.size(MAX_APPARENT_SIZE)}"
        elif not (abs(entry.mtime) < 1 << 92 and all(-1 <= each < 2**32 - 1 for each in owners)):
            flaw = "has an impossible time or owner"
        elif any(not x.startswith("user.") or x.startswith(OWN_XATTRS) for x in entry.user_xattrs):
            flaw = "has a forbidden xattr"
        else:
            return
        raise ValueError(f"{text.quote(entry.path[-200:])} {flaw}")

    def _make(self, entry: PortableEntry) -> None:
        tree = self._tree
        directory, name = tree.locate(entry.path)
        if entry.kind == FILE:
            fd = os.open(name, dirfd.CREATE, 0o600, dir_fd=directory)
            try:
                os.ftruncate(fd, entry.size)
                _set_xattrs(fd, entry)
            finally:
                os.close(fd)
        elif entry.kind in DIRECTORIES:
            os.mkdir(name, 0o700, dir_fd=directory)
            _set_xattrs(dirfd.through_proc(tree.at(entry.path)), entry)
            tree.set_opaque(entry.path, entry.kind == OPAQUE)
        elif entry.kind == LINK:
            os.symlink(entry.target, name, dir_fd=directory)
        elif entry.kind == FIFO:
            os.mkfifo(name, 0o600, dir_fd=directory)
        elif entry.kind == DELETED:
            tree.white_out(entry.path)

    def write(self, path: bytes, offset: int, content: bytes) -> None:
        entry = self._entries[path]
        if entry.kind != FILE or not 0 <= offset <= entry.size - len(content):
            raise ValueError(f"the content of {text.quote(path[-200:])} does not fit its size")
        if not self._open or self._open[0] != path:
            self._close_file()
            directory, name = self._tree.locate(path)
            self._open = path, os.open(name, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=directory)
        os.lseek(self._open[1], offset, os.SEEK_SET)
        dirfd.write_all(self._open[1], content)

    def _close_file(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._open = None

    def finish(self, described: Manifest, records: dict[bytes, State]) -> None:
        self._close_file()
        here = {}
        for path, base in records.items():
            uid, gid = self._owner(path, base.uid, base.gid)
            here[path] = base._replace(inode=min(base.inode, 0), ctime=0, uid=uid, gid=gid)
        bases.write(self._new.fd, bases.FILE, here)
        held = self._entries.values()
        opaque = {entry.path: entry.kind == OPAQUE for entry in held if entry.kind in DIRECTORIES}
        adopted = foreign.adopt(self._new, self._tree, described, self._local, opaque)
        self._progress.begin("setting modes and times", len(self._order))
        for path in reversed(self._order):
            self._progress.tick()
            self._set_attributes(self._entries[path])
        self._new.save(adopted)

    def _owner(self, path: bytes, uid: int, gid: int) -> tuple[int, int]:
        if NO_OWNER not in (uid, gid):
            return uid, gid
        for place in (path, *paths.ancestors(path)) if self._is_root else ():
            if status := self._host.stat(place):
                return status.st_uid, status.st_gid
        return os.geteuid(), os.getegid()

    def _set_attributes(self, entry: PortableEntry) -> None:
        if entry.kind in (DELETED, HARD_LINK):
            return
        directory, name = self._tree.locate(entry.path)
        if self._is_root and host.can_give(*(owner := self._owner(entry.path, *entry[4:6]))):
            os.chown(name, *owner, dir_fd=directory, follow_symlinks=False)
        os.utime(name, ns=(entry.mtime, entry.mtime), dir_fd=directory, follow_symlinks=False)
        if entry.kind != LINK:
            allowed = 0o3777 if entry.kind in DIRECTORIES else 0o1777
            dirfd.chmod_at(directory, name, entry.mode & allowed)


def _set_xattrs(file: int | bytes, entry: PortableEntry) -> None:
    for name, value in entry.user_xattrs.items():
        os.setxattr(file, name, value)
    if acl := entry.xattrs.get(ACCESS_ACL):
        mode = stat.S_IMODE(os.stat(file).st_mode)
        try:
            os.setxattr(file, ACCESS_ACL, acl)
        except OSError as error:
            raise ValueError(
                f"the ACL of {text.quote(entry.path[-200:])} cannot be kept here ({error.strerror})"
            ) from None
        os.chmod(file, mode)  # The ACL has set the final mode, which may forbid filling the entry.
