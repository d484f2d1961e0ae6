"""A workspace's tree: it mirrors host paths and holds what the guest wrote.

This is the one module that knows the whiteout formats. A deleted path is a *whiteout*: in
overlayfs's format a character device 0:0, and in the portable one a symlink to a target that
the manifest names. Both are always read, and `stat` shows both as the device. A directory that
replaces the host's instead of merging with it is *opaque*: it carries `user.overlay.opaque`.
The portable format has no such mark, and a whiteout for each deleted name instead.

A guest can close a file or directory even to its owner. To read it all the same, the tree *lends*
itself the missing permission, notes that in a journal first, and gives it back on closing.
"""

import errno
import os
import stat
from contextlib import suppress

from chimera import jsontext, paths, text
from chimera.errors import WorkspaceError
from chimera.linux import dirfd, host, mounts
from chimera.workspace import store
from chimera.workspace.manifest import OVERLAY, Manifest

OWN_XATTRS = "user.overlay."
ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
_OPAQUE = "user.overlay.opaque"
_ORIGIN = "user.overlay.origin"
_LENT = b"lent.jsonl"
_WHITEOUT_DRAFT = b"whiteout.new"
_DEVICE = os.stat_result((stat.S_IFCHR, *[0] * 9), {"st_rdev": 0})


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def is_directory(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


def is_opaque(side: dirfd.DirCache, directory: bytes) -> bool:
    try:
        return os.getxattr(dirfd.through_proc(side.at(directory)), _OPAQUE) == b"y"
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return False
        raise


def _xattr_names(file: int | bytes) -> list[str]:
    try:
        return os.listxattr(file)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []


def user_xattrs(file: int | bytes) -> dict[str, bytes]:
    """The extended attributes that count as part of a file."""
    return {
        name: os.getxattr(file, name)
        for name in sorted(_xattr_names(file))
        if name.startswith("user.") and not name.startswith(OWN_XATTRS)
    }


def raw_acl(path: bytes, name: str) -> bytes:
    """Empty if there is none."""
    try:
        return os.getxattr(path, name, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        return b""


class Tree(dirfd.DirCache):
    """A workspace's tree, reached by descriptor. It shows both formats of whiteout alike."""

    def __init__(
        self,
        workspace: store.WorkspaceDir,
        *,
        locked: bool = True,
        described: Manifest | None = None,
        top: bytes = store.TREE,
    ) -> None:
        """Without the lock a sandbox may be running, so nothing is lent or written."""
        if locked and workspace.has(store.ROLLBACK):
            raise WorkspaceError(
                f"a rollback of workspace {workspace.id} was interrupted; "
                f"`chimera workspace diff {workspace.id}` finishes it"
            )
        try:
            super().__init__(top, workspace.fd)
        except dirfd.MISSING:
            raise workspace.damaged("tree", "it is missing") from None
        self.workspace = workspace.fd
        described = described or workspace.manifest
        self.whiteout_format, self._whiteout = described.whiteout_format, described.whiteout
        self.visibility = described.visibility
        """What the last run had of the host below this tree."""
        self._lends = locked and os.geteuid() != 0
        self._lent: dict[int, tuple[bytes, int]] = {}
        if locked and workspace.has(_LENT):
            for line in host.read(_LENT, workspace.fd).split(b"\n")[:-1]:
                inode, path, mode = jsontext.loads(line)
                self._lent.setdefault(inode, (text.encode(path), mode))
            self.restore_modes()
            dirfd.remove_tree(workspace.fd, _LENT)  # It may have held just one torn line.

    def close(self) -> None:
        try:
            self.restore_modes()
        finally:
            super().close()

    def _enter(self, above: int, directory: bytes) -> int:
        fd = super()._enter(above, directory)
        self._lend(fd, directory, 0o500)
        return fd

    def _lend(self, fd: int, path: bytes, bits: int) -> None:
        if not self._lends:
            return
        status = os.fstat(fd)
        mode = stat.S_IMODE(status.st_mode)
        if mode & bits == bits or stat.S_ISLNK(status.st_mode):
            return
        if status.st_ino not in self._lent:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            journal = os.open(_LENT, flags, 0o600, dir_fd=self.workspace)
            try:
                line = jsontext.dumps([status.st_ino, path, mode]) + "\n"
                dirfd.write_all(journal, line.encode())
            finally:
                os.close(journal)
            self._lent[status.st_ino] = (path, mode)
        os.chmod(b"/proc/self/fd/%d" % fd, mode | bits)

    def restore_modes(self) -> None:
        if not self._lent:
            return
        lends, self._lends = self._lends, False
        for inode, (path, mode) in sorted(self._lent.items(), key=lambda pair: pair[1])[::-1]:
            try:
                status = self.stat(path)
            except PermissionError:
                continue  # An interrupted attempt had already closed the directory above.
            if status and status.st_ino == inode:
                self.chmod(path, mode)
        os.unlink(_LENT, dir_fd=self.workspace)
        self._lent.clear()
        self._lends = lends
        self.forget()

    def stat(self, path: bytes) -> os.stat_result | None:
        try:
            return self.stat_in(*self.locate(path))
        except dirfd.MISSING:
            return None

    def stat_in(self, directory: int, name: bytes) -> os.stat_result:
        status = os.stat(name, dir_fd=directory, follow_symlinks=False)
        may_be = status.st_size == len(self._whiteout) and stat.S_ISLNK(status.st_mode)
        return (
            _DEVICE if may_be and os.readlink(name, dir_fd=directory) == self._whiteout else status
        )

    def mode(self, status: os.stat_result) -> int:
        """The permissions that the guest gave to an entry."""
        lent = self._lent.get(status.st_ino)
        return lent[1] if lent else stat.S_IMODE(status.st_mode)

    def open(self, path: bytes) -> int:
        try:
            return super().open(path)
        except PermissionError:
            directory, name = self.locate(path)
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
            try:
                self._lend(fd, path, 0o400)
            finally:
                os.close(fd)
            return super().open(path)

    def writable(self, directory: bytes) -> int:
        """`at`, for a directory whose entries or attributes are about to change."""
        fd = self.at(directory)
        self._lend(fd, directory, 0o700)
        return fd

    def is_opaque(self, directory: bytes) -> bool:
        return is_opaque(self, directory)

    def set_opaque(self, directory: bytes, opaque: bool) -> None:
        """A portable tree cannot be given the mark, so there the host's names show through."""
        if opaque != self.is_opaque(directory) and (self.whiteout_format == OVERLAY or not opaque):
            path = dirfd.through_proc(self.writable(directory))
            if opaque:
                os.setxattr(path, _OPAQUE, b"y")
            else:
                os.removexattr(path, _OPAQUE)

    def white_out(self, path: bytes) -> None:
        directory, name = paths.split(path)
        self.expect_whiteouts(directory)
        self.make_whiteout(self.writable(directory), name)

    def replace_with_whiteout(self, path: bytes) -> None:
        """In one step, so that the host's entry never shows through."""
        directory, name = paths.split(path)
        dirfd.remove_tree(self.workspace, _WHITEOUT_DRAFT)
        self.expect_whiteouts(directory)
        self.make_whiteout(self.workspace, _WHITEOUT_DRAFT)
        os.rename(
            _WHITEOUT_DRAFT, name, src_dir_fd=self.workspace, dst_dir_fd=self.writable(directory)
        )

    def expect_whiteouts(self, directory: bytes) -> None:
        """overlayfs lists whiteouts in a directory that the host lacks, unless it has an origin."""
        if self.whiteout_format == OVERLAY:
            with suppress(FileExistsError):
                path = dirfd.through_proc(self.writable(directory))
                os.setxattr(path, _ORIGIN, b"", os.XATTR_CREATE)

    def remove_own_xattrs(self, path: bytes) -> None:
        """Of a file or directory. Only overlayfs keeps them from a guest."""
        fd = self.open(path)
        try:
            for name in _xattr_names(fd):
                if name.startswith(OWN_XATTRS):
                    self._lend(fd, path, 0o600)
                    os.removexattr(fd, name)
        finally:
            os.close(fd)

    def make_whiteout(self, directory: int, name: bytes) -> None:
        if self.whiteout_format == OVERLAY:
            os.mknod(name, stat.S_IFCHR, 0, dir_fd=directory)
        else:
            os.symlink(self._whiteout, name, dir_fd=directory)

    def replaced(self, path: bytes) -> bytes | None:
        """The entry, at `path` or above, by which the guest deleted or replaced the host's."""
        walked = paths.ROOT
        for name in paths.parts(path):
            walked = paths.join(walked, name)
            status = self.stat(walked)
            if status is None:
                return None
            if not stat.S_ISDIR(status.st_mode) or self.is_opaque(walked):
                return walked
        return None


def can_hold_deletions(directory: int, table: dict[bytes, mounts.Mount]) -> bool:
    """Whether this file system takes overlayfs's whiteouts."""
    mount = mounts.holding(os.readlink(b"/proc/self/fd/%d" % directory), table)
    if mount.kind in (b"overlay", b"nfs", b"nfs4"):
        return False
    try:
        os.setxattr(directory, "user.chimera", b"")
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return False
        raise
    return True
