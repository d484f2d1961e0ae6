"""Copy-up: a copy is made as a draft outside the tree, and appears there whole."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable

from chimera import paths
from chimera.engines.inprocess import wire
from chimera.engines.inprocess.handles import refuse
from chimera.engines.inprocess.leaping import LeapingDirectories, LeapingTree
from chimera.engines.inprocess.zones import MASKED, is_copied, zone_at
from chimera.linux import abi, calls, dirfd
from chimera.workspace import permissions, pins, store
from chimera.workspace.bases.recorder import COPIED, REPLACED
from chimera.workspace.copying import copy_content
from chimera.workspace.tree import OWN_XATTRS, is_directory, is_whiteout


class CopyUp:
    def __init__(
        self,
        workspace: store.WorkspaceDir,
        zones: dict[bytes, int],
        shared: wire.Shared,
        note: Callable[[bytes, str], None],
    ) -> None:
        """`note` records the base of a path, given what is to become of it."""
        self._zones, self._shared, self._note = zones, shared, note
        self._whiteout = workspace.manifest.whiteout
        self._tree = LeapingTree(workspace)
        self._pin = pins.of(workspace.fd)
        self._host = pins.Lower(self._pin) if self._pin else LeapingDirectories(paths.ROOT)
        # Beside the guests' spares, but where they cannot reach.
        dirfd.remove_tree(workspace.fd, store.DRAFTS)
        os.mkdir(store.DRAFTS, 0o700, dir_fd=workspace.fd)
        self._workspace = workspace
        self._drafts = os.open(store.DRAFTS, dirfd.ANCHOR, dir_fd=workspace.fd)

    def close(self) -> None:
        self._tree.close()
        self._host.close()
        os.close(self._drafts)
        dirfd.remove_tree(self._workspace.fd, store.DRAFTS)

    def _on_host(self, path: bytes) -> os.stat_result | None:
        return None if zone_at(path, self._zones) in MASKED else self._host.stat(path)

    def _host_names(self, directory: bytes) -> list[bytes]:
        if not is_directory(self._on_host(directory)):
            return []
        unruled = zone_at(paths.join(directory, b"."), self._zones)
        return [
            name
            for name in self._host.names(directory)
            if self._zones.get(paths.join(directory, name), unruled) not in MASKED
        ]

    def _copy_up(self, path: bytes, fate: str = COPIED) -> None:
        """Have the tree hold `path`, and so the directories above it."""
        status = self._tree.stat(path)
        if status is not None:
            if is_whiteout(status):
                raise refuse(errno.ENOENT)
            return
        missing = [path]
        while (status := self._tree.stat(paths.parent(missing[-1]))) is None:
            missing.append(paths.parent(missing[-1]))
        if not is_directory(status):
            raise refuse(errno.ENOENT)
        for each in reversed(missing):
            self._copy_one(each, fate)

    def _copy_one(self, path: bytes, fate: str = COPIED) -> None:
        """The copy appears whole, and its directory keeps its times."""
        if not is_copied(path, self._zones):
            raise refuse(errno.ENOENT)
        # Noted first: an edit on the host in between is then a conflict, and not lost.
        self._note(path, fate)
        original = self._on_host(path)
        if original is None:
            raise refuse(errno.ENOENT)
        self._draft(path, original, empty=fate == REPLACED)
        if not is_directory(original):
            self._shared.disguise(os.lstat(b"draft", dir_fd=self._drafts).st_ino, original)
        above, name = paths.split(path)
        directory = self._tree.writable(above)
        before = os.fstat(directory)
        self._move(self._drafts, b"draft", directory, name, abi.RENAME_NOREPLACE)
        os.utime(b".", ns=(before.st_atime_ns, before.st_mtime_ns), dir_fd=directory)

    def _draft(self, path: bytes, original: os.stat_result, *, empty: bool) -> None:
        kind = stat.S_IFMT(original.st_mode)
        if kind == stat.S_IFDIR:
            os.mkdir(b"draft", 0o700, dir_fd=self._drafts)
        elif kind == stat.S_IFREG:
            self._draft_file(path, original, empty=empty)
        elif kind == stat.S_IFLNK:
            os.symlink(self._host.readlink(path), b"draft", dir_fd=self._drafts)
        elif kind in (stat.S_IFIFO, stat.S_IFSOCK):
            os.mknod(b"draft", kind | 0o600, dir_fd=self._drafts)
        else:
            raise refuse(errno.EXDEV)
        if kind in (stat.S_IFDIR, stat.S_IFREG):
            _copy_xattrs(
                self._pin.real(path) if self._pin else path,
                dirfd.through_proc(self._drafts, b"draft"),
            )
        owner = original.st_uid if os.geteuid() == 0 else -1
        try:
            os.chown(b"draft", owner, original.st_gid, dir_fd=self._drafts, follow_symlinks=False)
        except OSError:
            pass  # a group that the user is not in
        times = (original.st_atime_ns, original.st_mtime_ns)
        os.utime(b"draft", ns=times, dir_fd=self._drafts, follow_symlinks=False)
        if kind != stat.S_IFLNK:
            os.chmod(b"draft", permissions.effective_mode(path, original), dir_fd=self._drafts)

    def _draft_file(self, path: bytes, original: os.stat_result, *, empty: bool) -> None:
        with open(os.open(b"draft", dirfd.CREATE, 0o600, dir_fd=self._drafts), "wb", 0) as copy:
            if not empty:
                with open(self._host.open(path), "rb", 0) as source:
                    if not os.path.samestat(os.fstat(source.fileno()), original):
                        raise refuse(errno.ENOENT)
                    copy_content(source.fileno(), copy.fileno(), original.st_size)

    def _move(
        self, directory: int, name: bytes, new_directory: int, new_name: bytes, flags: int
    ) -> None:
        """To get a new parent a directory must be writable, which for the guest it need not be."""
        try:
            _rename(directory, name, new_directory, new_name, flags)
        except PermissionError:
            mode = os.lstat(name, dir_fd=directory).st_mode
            if not stat.S_ISDIR(mode) or mode & 0o200:
                raise
            dirfd.chmod_at(directory, name, stat.S_IMODE(mode) | 0o200)
            try:
                _rename(directory, name, new_directory, new_name, flags)
                directory, name = new_directory, new_name
            finally:
                dirfd.chmod_at(directory, name, stat.S_IMODE(mode))

    def _copy_all(self, top: bytes) -> None:
        """Have the tree hold all that the guest sees at and below `top`."""
        self._copy_up(top)
        pending = [top] if is_directory(self._tree.stat(top)) else []
        while pending:
            directory = pending.pop()
            original = self._on_host(directory)
            if original and is_directory(original):
                self._shared.disguise(os.fstat(self._tree.at(directory)).st_ino, original)
            for name in self._host_names(directory):
                path = paths.join(directory, name)
                if self._tree.stat(path) is None:
                    self._copy_one(path)
                if is_directory(self._tree.stat(path)):
                    pending.append(path)


def _rename(directory: int, name: bytes, new_directory: int, new_name: bytes, flags: int) -> None:
    try:
        calls.renameat2(directory, name, new_directory, new_name, flags)
        return
    except OSError as error:
        if error.errno != errno.EINVAL or not flags:
            raise
    # NFS has neither flag. The supervisor is the only one to change these names.
    aside = b".chimera-" + os.urandom(8).hex().encode()
    if flags == abi.RENAME_EXCHANGE:
        os.rename(new_name, aside, src_dir_fd=new_directory, dst_dir_fd=directory)
    os.rename(name, new_name, src_dir_fd=directory, dst_dir_fd=new_directory)
    if flags == abi.RENAME_EXCHANGE:
        os.rename(aside, name, src_dir_fd=directory, dst_dir_fd=directory)


def _copy_xattrs(original: bytes, copy: bytes) -> None:
    try:
        for name in os.listxattr(original, follow_symlinks=False):
            if name.startswith(("user.", "system.posix_acl_")) and not name.startswith(OWN_XATTRS):
                os.setxattr(copy, name, os.getxattr(original, name, follow_symlinks=False))
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.EACCES, errno.EINVAL):
            raise
