"""Makes rename, link and rmdir work as on the host, where overlayfs and mounts get in the way."""

import errno
import os
import stat
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera import paths
from chimera.engines import path_checks
from chimera.engines.kernel import layout, lookup
from chimera.engines.kernel.lookup import GuestEntry
from chimera.isolation.spec import SandboxSpec
from chimera.linux import abi, dirfd
from chimera.linux.notify import Listener, Notification
from chimera.policy.visibility.hidden_paths import MISSING
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree

if TYPE_CHECKING:
    from chimera.engines.kernel.crossmount import CrossMount
    from chimera.engines.kernel.mover import DirectoryMover

RENAMING = ("rename", "renameat", "renameat2")
LINKING = ("link", "linkat")
REMOVING = ("rmdir", "unlinkat")

_LINK_NUMBERS = {abi.SYSCALLS.get(name) for name in LINKING}
# How often a link may drop the cache of lookups.
_BURST, _PER_SECOND = 100, 20


class MountTable:
    """Which of the host's paths are mounts in the view, and what may become of each."""

    def __init__(self, spec: SandboxSpec, shape: layout.Layout, covered: set[bytes]) -> None:
        """`covered` has further paths that must not move."""
        policy = spec.policy
        self._on_host = set(spec.mounts)
        self.stored = {layer.path: layer.writes == layout.STORED for layer in shape.layers}
        """Of each mount, whether writes to it go to the workspace."""
        copied = {path: self.is_in_stored_layer(path) for path in policy.cow}
        granted = (*policy.ro, *policy.rw, *policy.socket, *path_checks.SYSTEM)
        self.stored |= dict.fromkeys(granted, False) | copied
        self.removable = set() if policy.rearranges else self._find_removable(spec)
        """The layers that are mounts only because they are shown in a closed directory."""
        secrets = [path for path, kind in spec.hidden.kinds.items() if kind != MISSING]
        self.fixed = {*self.stored, *shape.files, *covered, *secrets} - self.removable
        """What can neither move nor go."""
        self.fixed.update(*(each.covers for each in spec.provided))
        self.pinned: set[bytes] = set()
        """The directories above the paths that were denied during the run, which cannot move."""

    def _find_removable(self, spec: SandboxSpec) -> set[bytes]:
        mounted = spec.hidden.visibility.shown.union(spec.pin.live if spec.pin else ())
        return {
            path
            for path in mounted.difference(spec.mounts, spec.policy.cow)
            if self.stored.get(path) and self.is_in_stored_layer(paths.parent(path))
        }

    def remove(self, path: bytes) -> None:
        self.removable.remove(path)
        del self.stored[path]

    def is_in_stored_layer(self, path: bytes) -> bool:
        mount = paths.enclosing(path, self.stored)
        return mount is not None and self.stored[mount]

    def is_stored(self, path: bytes) -> bool:
        return self.is_in_stored_layer(path) and path not in self.fixed

    def crosses(self, old: bytes, new: bytes) -> bool:
        """Whether only the sandbox's own mounts lie between the two."""
        if not (self.is_stored(old) and self.is_stored(new)):
            return False
        if old in self.pinned or new in self.removable:
            return False
        if any(paths.within(path, old) for path in (*self.fixed, *self.removable)):
            return False
        layers, on_host = (
            {paths.enclosing(paths.parent(path), table) for path in (old, new)}
            for table in (self.stored, self._on_host)
        )
        return len(layers) == 2 and len(on_host) == 1


class TwoNameTrap:
    """Reads a rename's or a link's two names, and passes the call to what it needs."""

    def __init__(
        self,
        workspace: WorkspaceDir,
        root: lookup.GuestRoot,
        table: MountTable,
        refresh: Callable[[], None],
        whole: int | None,
    ) -> None:
        """`whole` has everything at its host path, if the guest's root does not."""
        self._workspace, self._root, self._table = workspace, root, table
        self._is_rearranged = whole is not None
        self._rename = RenameTrap(workspace, root, root.fd if whole is None else whole, table)
        self._link = LinkTrap(workspace, root, table.is_stored, refresh)
        self._cross_mount: CrossMount | None = None

    def __call__(self, listener: Listener, call: Notification) -> None:
        is_link = call.number in _LINK_NUMBERS
        try:
            ends = lookup.ends(call)
        except OSError:
            listener.proceed(call)  # The kernel will meet the same obstacle.
            return
        if not (self._is_rearranged or lookup.is_within_one_mount(ends)):
            if self._cross_mount is None:
                from chimera.engines.kernel.crossmount import CrossMount

                self._cross_mount = CrossMount(self._workspace, self._root, self._table.crosses)
            if self._cross_mount.handle(listener, call, ends, is_link=is_link):
                return
        (self._link if is_link else self._rename)(listener, call, ends)

    def close(self) -> None:
        if self._cross_mount:
            self._cross_mount.close()


class _RefusedError(Exception):
    """The call is to fail with this errno."""


class RenameTrap:
    """Makes renaming a host directory work.

    Without `redirect_dir`, which a user namespace may not use, overlayfs renames only directories
    that lie wholly in the upper layer. So each rename waits here while such a directory is moved
    there, and then goes ahead as the guest's own call, under the kernel's own checks. Nothing here
    confines: a guest that changes the path meanwhile just gets EXDEV.

    A move costs a process its working directory there, so none is made for a call that must fail.
    That is refused here, since another guest's could clear its way before the kernel looked.
    """

    def __init__(
        self, workspace: WorkspaceDir, root: lookup.GuestRoot, whole: int, table: MountTable
    ) -> None:
        """`whole` is the view with everything at its host path."""
        self._workspace, self._root, self._whole = workspace, root, whole
        self._writable, self._fixed = table.stored, table.fixed
        self._holding = paths.above(table.fixed)
        self._pinned, self._removable = table.pinned, table.removable
        self._mover: DirectoryMover | None = None

    def __call__(self, listener: Listener, call: Notification, ends: lookup.NamePair) -> None:
        try:
            movers = self._directories_to_move(ends)
        except _RefusedError as refusal:
            listener.answer(call, -refusal.args[0])
            return
        except OSError:
            movers = []  # The kernel will meet the same obstacle, and name it properly.
        try:
            for path in movers:
                if listener.is_waiting(call):
                    self._move(path)
        except OSError as error:
            listener.answer(call, -(error.errno or errno.EIO))
        else:
            listener.proceed(call)

    def _directories_to_move(self, given: lookup.NamePair) -> list[bytes]:
        source, target, flags = given
        if flags != abi.RENAME_EXCHANGE and _is_plainly_a_file(*source):
            return []
        if flags > abi.RENAME_EXCHANGE:
            return []
        with self._find(*source) as old, self._find(*target) as new:
            ends = (old, new) if flags == abi.RENAME_EXCHANGE else (old,)
            moved = [end for end in ends if stat.S_ISDIR(end.mode)]
            if not moved or old.path == new.path:
                return []
            failure = _predict_errno(old, new, flags)
            if not failure and any(
                e.path in self._holding or e.path in self._pinned for e in moved
            ):
                raise _RefusedError(errno.EBUSY)
            if not failure and any(paths.within(p, e.path) for p in self._removable for e in moved):
                raise _RefusedError(errno.EXDEV)  # `mv` then copies, and removes.
            mount = paths.enclosing(paths.parent(old.path), self._writable)
            if mount is None or mount != paths.enclosing(paths.parent(new.path), self._writable):
                return []
            if not self._writable[mount] or not _is_permitted(old, new, moved):
                return []
            if failure:
                raise _RefusedError(failure)
            if not flags and new.mode and _has_entries(new):
                raise _RefusedError(errno.ENOTEMPTY)  # overlayfs would say EXDEV first
            return [end.path for end in moved if end.path not in self._fixed]

    def _find(self, start: bytes, path: bytes) -> GuestEntry:
        try:
            return GuestEntry(self._root, start, path)
        except dirfd.MISSING:
            if failure := lookup.missing_directory(start, path):
                raise _RefusedError(failure) from None
            raise

    def _move(self, path: bytes) -> None:
        if self._mover is None:
            from chimera.engines.kernel.mover import DirectoryMover

            self._mover = DirectoryMover(self._workspace, self._whole)
        self._mover.move_up(path)


def _predict_errno(old: GuestEntry, new: GuestEntry, flags: int) -> int:
    """The errno of a call that cannot work, or 0."""
    if not old.mode or (flags == abi.RENAME_EXCHANGE and not new.mode):
        return errno.ENOENT
    if flags == abi.RENAME_NOREPLACE and new.mode:
        return errno.EEXIST
    if paths.within(new.path, old.path):
        return errno.EINVAL
    if paths.within(old.path, new.path):
        return errno.EINVAL if flags else errno.ENOTEMPTY
    return errno.ENOTDIR if not flags and new.mode and not stat.S_ISDIR(new.mode) else 0


def _is_permitted(old: GuestEntry, new: GuestEntry, moved: list[GuestEntry]) -> bool:
    if not (old.is_writable(parent=True) and new.is_writable(parent=True)):
        return False
    # A directory that gets another parent has its `..` rewritten.
    same_parent = paths.parent(old.path) == paths.parent(new.path)
    return same_parent or all(end.is_writable() for end in moved)


def _has_entries(directory: GuestEntry) -> bool:
    try:
        with os.scandir(dirfd.through_proc(directory.directory, directory.name)) as entries:
            return next(entries, None) is not None
    except PermissionError:
        return False


def _is_plainly_a_file(start: bytes, path: bytes) -> bool:
    """The common case, in one call. An absolute symlink leads this lookup astray, harmlessly."""
    try:
        return not stat.S_ISDIR(os.lstat(start + b"/" + path).st_mode)
    except OSError:
        return False


class LinkTrap:
    """Makes a new hard link to a host file show the same inode number as its first name.

    Linking copies the file up. In a user namespace overlayfs cannot trace a copy back to its
    origin, so the new name shows the copy's number, while the old name keeps the host's for as long
    as its lookup is cached. So the file is copied up first, and the cache is dropped. That slows
    every other lookup down, so a program that links thousands of files gets it for only some of
    them.

    The number from before the link is lost all the same. A local `git clone` insists on it, so
    there the link is refused, and git copies instead.
    """

    def __init__(
        self,
        workspace: WorkspaceDir,
        root: lookup.GuestRoot,
        is_stored: Callable[[bytes], bool],
        refresh: Callable[[], None],
    ) -> None:
        self._workspace, self._root = workspace, root
        self._is_stored, self._refresh = is_stored, refresh
        self._spent_until = 0.0

    def __call__(self, listener: Listener, call: Notification, ends: lookup.NamePair) -> None:
        now = time.monotonic()
        try:
            if self._is_host_object(*ends[0]):
                listener.answer(call, -errno.EXDEV)
                return
            if self._spent_until < now + _BURST / _PER_SECOND:
                self._spent_until = max(self._spent_until, now) + 1 / _PER_SECOND
                if self._copy_up(listener, call, ends):
                    self._refresh()
        except OSError:
            pass  # The kernel will meet the same obstacle, and name it properly.
        listener.proceed(call)

    def _is_host_object(self, start: bytes, path: bytes) -> bool:
        if b"/objects/" not in path or b"/tmp_" in path:
            return False
        with (
            GuestEntry(self._root, start, path) as old,
            Tree(self._workspace, locked=False) as tree,
        ):
            if not (b".git/" in old.path and stat.S_ISREG(old.mode) and self._is_stored(old.path)):
                return False
            copy = tree.stat(old.path)
        return copy is None or copy.st_ino != old.inode

    def _copy_up(self, listener: Listener, call: Notification, ends: lookup.NamePair) -> bool:
        """Whether the view still shows the host's inode for the file."""
        with GuestEntry(self._root, *ends[0]) as old:
            if not stat.S_ISREG(old.mode) or not self._is_stored(old.path):
                return False
            with Tree(self._workspace, locked=False) as tree:
                copy = tree.stat(old.path)
            if copy is None and listener.is_waiting(call):
                dirfd.chmod_at(old.directory, old.name, stat.S_IMODE(old.mode))
            return copy is None or copy.st_ino != old.inode


class RmdirTrap:
    """Lets a guest remove a directory that is a mount only because it is shown in a closed one.

    The kernel refuses that within the mount's own namespace. From the supervisor's it works, and
    the mount goes with the directory.
    """

    def __init__(self, root: lookup.GuestRoot, table: MountTable) -> None:
        self._root, self._table = root, table
        self._names = {paths.split(path)[1] for path in table.removable}

    def __call__(self, listener: Listener, call: Notification) -> None:
        args = call.args
        if call.number == abi.SYSCALLS.get("rmdir"):
            args = (abi.AT_FDCWD, args[0], abi.AT_REMOVEDIR)
        try:
            start, path = lookup.read_name(call, args[0], args[1])
            is_rmdir = args[2] & 0xFFFFFFFF == abi.AT_REMOVEDIR
            if is_rmdir and os.path.basename(path.rstrip(b"/")) in self._names:
                with GuestEntry(self._root, start, path) as found:
                    if found.path in self._table.removable and lookup.has_users_rights(call):
                        self._remove(listener, call, found)
                        return
        except OSError:
            pass  # The kernel will meet the same obstacle, and name it properly.
        listener.proceed(call)

    def _remove(self, listener: Listener, call: Notification, found: GuestEntry) -> None:
        # Below the mount, the host's entries do not show.
        if os.listdir(dirfd.through_proc(found.directory, found.name)):
            listener.answer(call, -errno.ENOTEMPTY)
        elif listener.is_waiting(call):
            os.rmdir(found.name, dir_fd=found.directory)
            self._table.remove(found.path)
            listener.answer(call, 0)
