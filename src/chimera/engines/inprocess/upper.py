"""Every change to a name that the host has.

The tree has no opaque directories here. A directory that takes the place of a deleted one gets a
whiteout for each name that the host has in it. Each change shows in one step, so a guest that
looks meanwhile never finds a stale host file, and a crash leaves nothing half done.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from chimera import paths
from chimera.engines.inprocess import wire
from chimera.engines.inprocess.delegate import checked, refuse
from chimera.engines.inprocess.zones import MASKED, is_copied, zone_at
from chimera.isolation.spec import SandboxSpec
from chimera.linux import abi, calls, dirfd
from chimera.policy.visibility.hidden_paths import MISSING
from chimera.workspace import pins, store
from chimera.workspace.bases.recorder import APPENDED, COPIED, REPLACED
from chimera.workspace.state import DELETED
from chimera.workspace.tree import (
    OWN_XATTRS,
    Tree,
    is_directory,
    is_whiteout,
    permissions,
    rename_journal,
)
from chimera.workspace.tree.copying import copy_content

_MIN_DEPTH = 3


class _OneShotDirCache(dirfd.DirCache):
    """For directories that are opened afresh at each request: one call reaches the first."""

    def at(self, directory: bytes) -> int:
        if not self._open and directory.count(b"/") > _MIN_DEPTH:
            self._open_at_once(paths.parent(directory))
        return super().at(directory)

    def _open_at_once(self, directory: bytes) -> None:
        """Whatever is unusual is left to the walk, which can lend itself permissions."""
        try:
            fd = calls.openat2(self._root, directory[1:], dirfd.ANCHOR, calls.RESOLVE_NO_SYMLINKS)
        except OSError:
            return
        if os.fstat(fd).st_mode & 0o500 == 0o500:
            self._open[directory] = fd
        else:
            os.close(fd)


class _OneShotTree(_OneShotDirCache, Tree):
    """The workspace's tree, opened in that way."""


class CopyUp:
    """Makes each copy as a draft outside the tree, so that it appears there whole."""

    def __init__(
        self,
        workspace: store.WorkspaceDir,
        zones: dict[bytes, int],
        shared: wire.SharedMemory,
        before_write: Callable[[bytes, str], None],
    ) -> None:
        """`before_write` records the base of a path, given what is to become of it."""
        self._zones, self._shared, self._before_write = zones, shared, before_write
        self._whiteout = workspace.manifest.whiteout
        self._tree = _OneShotTree(workspace)
        self._pin = pins.of(workspace.fd)
        self._host = pins.PinnedHost(self._pin) if self._pin else _OneShotDirCache(paths.ROOT)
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
        self._before_write(path, fate)
        original = self._on_host(path)
        if original is None:
            raise refuse(errno.ENOENT)
        self._draft(path, original, empty=fate == REPLACED)
        if not is_directory(original):
            self._shared.map_identity(os.lstat(b"draft", dir_fd=self._drafts).st_ino, original)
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
        with suppress(OSError):  # a group that the user is not in
            os.chown(b"draft", owner, original.st_gid, dir_fd=self._drafts, follow_symlinks=False)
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
                self._shared.map_identity(os.fstat(self._tree.at(directory)).st_ino, original)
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


class Upper(CopyUp):
    """Answers the requests to copy up, remove, rename and link, one at a time."""

    def __init__(
        self,
        workspace: store.WorkspaceDir,
        spec: SandboxSpec,
        zones: dict[bytes, int],
        shared: wire.SharedMemory,
        before_write: Callable[[bytes, str], None],
    ) -> None:
        super().__init__(workspace, zones, shared, before_write)
        hidden, policy = spec.hidden, spec.policy
        movable = {*hidden.visibility.closed, *hidden.visibility.shown}.difference(
            policy.ro,
            policy.rw,
            policy.cow,
            policy.only,
            policy.tmpfs,
            policy.socket,
            hidden.kinds,
        )
        self._fixed = {p for p in zones if p not in movable and hidden.kinds.get(p) != MISSING}
        self._fixed.update(filter(hidden.visibility.shows, spec.mounts))
        self._holding = {above for path in self._fixed for above in paths.ancestors(path)}

    def change(self, request: wire.RuntimeRequest) -> None:
        flags = request.numbers[0]
        try:
            if request.ask == wire.ASK_COPY_UP:
                fate = REPLACED if flags & os.O_TRUNC else APPENDED if flags else COPIED
                self._copy_up(self._changeable(request.path), fate)
            elif request.ask == wire.ASK_REMOVE:
                self._remove(self._changeable(request.path), directory=bool(flags))
            elif request.ask == wire.ASK_RENAME:
                self._rename(self._changeable(request.path), self._changeable(request.other), flags)
            elif request.ask == wire.ASK_REPLACE_WHITEOUT:
                self._place_spare(request.path, self._changeable(request.other))
            elif request.ask == wire.ASK_LINK:
                self._link_to_draft(self._changeable(request.path))
                self._place_draft(self._changeable(request.other))
            else:
                raise refuse(errno.ENOSYS)
        finally:
            dirfd.remove_tree(self._drafts, b"draft")
            self._tree.restore_modes()
            # Guests move directories too, and so does the user.
            self._tree.forget()
            self._host.forget()

    def _changeable(self, path: bytes) -> bytes:
        if zone_at(checked(path), self._zones) not in (wire.ZONE_COW, wire.ZONE_MASKED):
            raise refuse(errno.EROFS)
        self._shared.expect(path)
        return path

    def _seen(self, path: bytes) -> os.stat_result | None:
        """What the guest sees at a path whose directory is in the tree."""
        status = self._tree.stat(path)
        if status is None:
            return self._on_host(path)
        return None if is_whiteout(status) else status

    def _enter(self, path: bytes) -> None:
        """Have the tree hold the directory of a name that is about to change."""
        self._copy_up(paths.parent(path))
        if not is_directory(self._tree.stat(paths.parent(path))):
            raise refuse(errno.ENOTDIR)

    def _check_empty(self, directory: bytes) -> None:
        held = self._tree.names(directory) if self._tree.stat(directory) else []
        if set(self._host_names(directory)).difference(held):
            raise refuse(errno.ENOTEMPTY)
        if any(self._seen(paths.join(directory, name)) for name in held):
            raise refuse(errno.ENOTEMPTY)

    def _remove(self, path: bytes, *, directory: bool) -> None:
        self._enter(path)
        status = self._seen(path)
        if status is None or directory != is_directory(status):
            raise refuse(
                errno.ENOENT if status is None else errno.ENOTDIR if directory else errno.EISDIR
            )
        if path in self._fixed:
            raise refuse(errno.EBUSY)
        if directory:
            self._check_empty(path)
        self._delete(path)

    def _delete(self, path: bytes) -> None:
        held = self._tree.stat(path)
        if held is None:
            self._before_write(path, DELETED)
            self._tree.white_out(path)
            return
        if self._on_host(path):
            os.symlink(self._whiteout, b"draft", dir_fd=self._drafts)
            self._replace_with_draft(path, held)
        else:
            self._unlink(self._tree.writable(paths.parent(path)), paths.split(path)[1], held)
            self._forget(path, held)

    def _forget(self, path: bytes, gone: os.stat_result | None) -> None:
        if gone and (is_directory(gone) or gone.st_nlink == 1):
            self._shared.unmap_identity(gone.st_ino)
        self._tree.forget(path)

    def _unlink(self, above: int, name: bytes, held: os.stat_result) -> None:
        """Guests add to a directory without asking, so only rmdir can tell that it is empty."""
        if not is_directory(held):
            os.unlink(name, dir_fd=above)
            return
        dirfd.chmod_at(above, name, 0o700)
        with dirfd.DirCache(name, above) as inside:
            fd = inside.at(paths.ROOT)
            marks = [n for n in dirfd.names_in(fd) if is_whiteout(self._tree.stat_in(fd, n))]
            for mark in marks:
                os.unlink(mark, dir_fd=fd)
            try:
                os.rmdir(name, dir_fd=above)
            except OSError:
                for mark in marks:
                    self._tree.make_whiteout(fd, mark)
                dirfd.chmod_at(above, name, stat.S_IMODE(held.st_mode))
                raise

    def _replace_with_draft(
        self, path: bytes, held: os.stat_result | None, *, clobber: bool = False
    ) -> None:
        """`clobber`: what a guest has put there since `held` was seen may go too."""
        above, name = paths.split(path)
        if held is None and self._on_host(path):
            self._before_write(path, REPLACED)
        if not (
            held and (is_directory(held) or is_directory(os.lstat(b"draft", dir_fd=self._drafts)))
        ):
            flags = 0 if held or clobber else abi.RENAME_NOREPLACE
            self._move(self._drafts, b"draft", self._tree.writable(above), name, flags)
            self._forget(path, held)
            return
        if is_directory(held):
            self._tree.restore_modes()
            self._tree.chmod(path, 0o700)
        directory = self._tree.writable(above)
        self._move(self._drafts, b"draft", directory, name, abi.RENAME_EXCHANGE)
        try:
            self._unlink(self._drafts, b"draft", held)
        except OSError:
            self._move(self._drafts, b"draft", directory, name, abi.RENAME_EXCHANGE)
            raise
        self._forget(path, held)

    def _place_spare(self, name: bytes, path: bytes) -> None:
        if b"/" in name or name in (b"", b".", b".."):
            raise refuse(errno.EINVAL)
        with dirfd.DirCache(store.WORK, self._workspace.fd) as work:
            self._move(work.at(b"/spare"), name, self._drafts, b"draft", 0)
        self._enter(path)
        above, made = (
            os.fstat(self._tree.at(paths.parent(path))),
            os.lstat(b"draft", dir_fd=self._drafts),
        )
        if above.st_mode & stat.S_ISGID and (is_directory(made) or made.st_nlink == 1):
            with suppress(PermissionError):  # what it would have inherited in its place
                os.chown(b"draft", -1, above.st_gid, dir_fd=self._drafts, follow_symlinks=False)
            if is_directory(made):
                dirfd.chmod_at(self._drafts, b"draft", stat.S_IMODE(made.st_mode) | stat.S_ISGID)
        self._place_draft(path)

    def _place_draft(self, path: bytes) -> None:
        self._enter(path)
        if self._seen(path):
            raise refuse(errno.EEXIST)
        if is_directory(os.lstat(b"draft", dir_fd=self._drafts)):
            with dirfd.DirCache(b".", self._drafts) as drafts:
                self._cover(drafts, b"/draft", path)
        self._replace_with_draft(path, self._tree.stat(path))

    def _link_to_draft(self, path: bytes) -> None:
        directory, name = self._tree.locate(path)
        os.link(
            name, b"draft", src_dir_fd=directory, dst_dir_fd=self._drafts, follow_symlinks=False
        )

    def _cover(self, side: dirfd.DirCache, top: bytes, destination: bytes) -> None:
        """Give the directory `top` whiteouts for what the host would show through it elsewhere."""
        pending = [(top, destination)]
        while pending:
            directory, there = pending.pop()
            names = self._host_names(there)
            status = os.fstat(side.at(directory))
            if names and status.st_mode & 0o700 != 0o700:
                side.chmod(directory, stat.S_IMODE(status.st_mode) | 0o700)
            for name in names:
                held = side.stat(paths.join(directory, name))
                if held is None:
                    os.symlink(self._whiteout, name, dir_fd=side.at(directory))
                elif is_directory(held):
                    pending.append((paths.join(directory, name), paths.join(there, name)))
            if names:
                os.utime(
                    b".", ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=side.at(directory)
                )
                side.chmod(directory, stat.S_IMODE(status.st_mode))

    def _check_rename(self, old: bytes, new: bytes, flags: int) -> os.stat_result:
        moved, target = self._seen(old), self._seen(new)
        exchanges = flags == abi.RENAME_EXCHANGE
        if moved is None or (exchanges and target is None):
            raise refuse(errno.ENOENT)
        if paths.within(new, old) or paths.within(old, new):
            raise refuse(errno.EINVAL)
        for path in (old, new) if exchanges else (old,):
            if path in self._fixed or path in self._holding:
                raise refuse(errno.EBUSY)
        if target and not exchanges:
            if flags == abi.RENAME_NOREPLACE or new in self._fixed:
                raise refuse(errno.EEXIST if flags else errno.EBUSY)
            if is_directory(moved) != is_directory(target):
                raise refuse(errno.EISDIR if is_directory(target) else errno.ENOTDIR)
            if is_directory(target):
                self._check_empty(new)
        return moved

    def _rename(self, old: bytes, new: bytes, flags: int) -> None:
        self._enter(old)
        self._enter(new)
        self._check_rename(old, new, flags)
        exchanges = flags == abi.RENAME_EXCHANGE
        for source, destination in ((old, new), (new, old))[: 1 + exchanges]:
            try:
                self._copy_all(source)
            except PermissionError:  # It holds something unreadable: let `mv` do what it can.
                raise refuse(errno.EXDEV) from None
            if is_directory(self._tree.stat(source)):
                self._cover(self._tree, source, destination)
        self._tree.restore_modes()
        self._tree.forget()
        moved = self._check_rename(old, new, flags)  # Guests have gone on during the copying.
        if exchanges:
            self._move_in_tree(old, new, abi.RENAME_EXCHANGE)
        elif is_directory(moved):
            self._swap_with_whiteout(old, new, self._tree.stat(new), clobber=False)
        else:
            self._rename_file(old, new, clobber=not flags)

    def _move_in_tree(self, old: bytes, new: bytes, flags: int) -> None:
        source = os.dup(self._tree.writable(paths.parent(old)))
        try:
            target = self._tree.writable(paths.parent(new))
            self._move(source, paths.split(old)[1], target, paths.split(new)[1], flags)
        finally:
            os.close(source)
        self._tree.forget()

    def _rename_file(self, old: bytes, new: bytes, *, clobber: bool) -> None:
        replaced = self._tree.stat(new)
        if not self._on_host(old):
            if replaced is None and self._on_host(new):
                self._before_write(new, REPLACED)
            self._move_in_tree(old, new, 0 if clobber or replaced else abi.RENAME_NOREPLACE)
            self._forget(new, replaced)
            return
        if is_whiteout(replaced) if replaced else not self._on_host(new):
            try:
                self._swap_with_whiteout(old, new, replaced, clobber=clobber)
                return
            except FileExistsError:  # A guest has just made it.
                if not clobber:
                    raise
                os.unlink(b"draft", dir_fd=self._drafts)
        # For a moment it has both names, rather than the host's file showing at the old one.
        rename_journal.begin_twin(self._workspace, old, new)
        try:
            self._link_to_draft(old)
            self._replace_with_draft(new, replaced, clobber=clobber)
            self._delete(old)
        finally:
            rename_journal.end(self._workspace)

    def _swap_with_whiteout(
        self, old: bytes, new: bytes, held: os.stat_result | None, *, clobber: bool
    ) -> None:
        """The whiteout then hides the host's at the old name. `held` is the tree's `new`."""
        if held is None or not is_whiteout(held):
            os.symlink(self._whiteout, b"draft", dir_fd=self._drafts)
            self._replace_with_draft(new, held)
        self._move_in_tree(old, new, abi.RENAME_EXCHANGE)
        left = self._tree.stat(old)
        if left and not is_whiteout(left):  # A guest has renamed its own file onto the whiteout.
            if not clobber:
                self._move_in_tree(old, new, abi.RENAME_EXCHANGE)
                raise refuse(errno.EEXIST)
            self._delete(old)
        elif not self._on_host(old):
            os.unlink(paths.split(old)[1], dir_fd=self._tree.writable(paths.parent(old)))
