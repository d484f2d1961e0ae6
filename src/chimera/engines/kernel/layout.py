"""Looks at the host and decides which overlays show it.

An overlay shows one file system, and in a user namespace it cannot start at a directory that has
mounts below it. Such a directory is rebuilt entry by entry in a *skeleton* in memory,
and each directory in it gets an overlay, a *layer*, of its own. Directories are never simply bound
read-only where they could hold a socket or FIFO, since those reach the host through a bind.

A closed directory is rebuilt in the same way, from the entries that are shown. Whiteouts for the
others would be cheaper, but would let through every name that the host makes during the run.
"""

import os
import stat
from contextlib import suppress
from typing import NamedTuple

from chimera import paths, text
from chimera.engines.path_checks import SYSTEM
from chimera.errors import SetupError
from chimera.isolation import landlock
from chimera.isolation.spec import SandboxSpec
from chimera.linux import mounts
from chimera.policy.visibility.hidden_paths import MISSING
from chimera.workspace.tree import Tree, permissions

# How a layer takes writes.
STORED = "stored"  # into the workspace
SEALED = "sealed"  # Landlock refuses them, so the guest gets EACCES as it would outside
READ_ONLY = "read-only"
BOUND = "bound"  # no overlay: a read-only bind

# What a skeleton holds.
DIRECTORY, LINK, COPY, BIND, SOCKET = "directory", "link", "copy", "bind", "socket"

# No server can listen on these. overlayfs refuses those that ignore case.
_BINDABLE = frozenset(b"vfat msdos exfat squashfs iso9660 erofs cramfs".split())
_MAX_COPIED = 64 << 20
_MAX_COPIED_PROGRAM = 1 << 20
_MAX_REMEMBERED = 1024

# Looking at every entry of /etc and its like is most of a survey, and nearly always finds the
# same. So a later survey starts from the last answer, and `confirm` looks while init mounts.
_last_seen: dict[bytes, tuple[bytes, ...] | None] = {}


class MountLayer(NamedTuple):
    """One mount of the view."""

    path: bytes
    writes: str
    mode: int
    of_skeleton: bool = False
    noexec: bool = False
    source: bytes = b""
    """The directory of a pin that it shows in place of the host's."""


class SkeletonEntry(NamedTuple):
    """One entry of the skeleton."""

    path: bytes
    kind: str
    mode: int = 0
    target: bytes = b""
    status: os.stat_result | None = None


class Layout(NamedTuple):
    """All mounts of the view, and what they need."""

    layers: list[MountLayer]
    """Each comes after those that it lies in."""
    skeleton: list[SkeletonEntry]
    files: list[bytes]
    """Single files to bind read-only."""
    scaffold: list[bytes]
    """Directories that the tree must have before it is mounted."""
    warnings: list[str]
    presumed: dict[bytes, tuple[bytes, ...] | None]
    """What `_writable_entries` is taken to say of some directories, until `confirm` has looked."""


class _LayoutPlanner:
    """Walks down from the host's root, and adds to a layout what shows each directory."""

    def __init__(self, spec: SandboxSpec, tree: Tree) -> None:
        self.spec = spec
        self.tree = tree if tree.names(paths.ROOT) else None
        self.layout = Layout([], [], [], [], [], {})
        self.visibility = spec.hidden.visibility
        self.points = {*spec.mounts, *self.visibility.closed}
        self.pinned = spec.pin.roots if spec.pin else ()
        self.points.update(self.pinned, spec.pin.live if spec.pin else ())
        self.above_points = paths.above(self.points)
        self.above_mounts = paths.above(spec.mounts)
        self.skipped = {*SYSTEM, *spec.policy.rw}
        self.skipped.update(p for p, kind in spec.hidden.kinds.items() if kind != MISSING)
        self.anchors = _anchors(spec)
        self.seen: dict[bytes, tuple[bytes, ...] | None] = {}
        self.space = _MAX_COPIED
        # Before 6.6, overlayfs fills the kernel's log with warnings about an upper on tmpfs.
        sealable = spec.landlock >= landlock.ABI_WRITES and spec.host.kernel >= (6, 6)
        self.unwritable = SEALED if sealable else READ_ONLY

    def place(
        self, path: bytes, status: os.stat_result, *, in_skeleton: bool, stored: bool
    ) -> None:
        """Show a directory. `in_skeleton`: its parent is. `stored`: a stored layer is above."""
        mode = permissions.effective_mode(path, status)
        if in_skeleton:
            self.layout.skeleton.append(SkeletonEntry(path, DIRECTORY, mode, status=status))
        if path in self.skipped or not (mode & 0o100 or self.spec.host.uid == 0):
            return
        is_closed = path in self.visibility.closed
        if self.tree and self.tree.replaced(path):
            if not stored:
                raise SetupError(
                    f"this workspace replaced {text.show(path)}, which is a mount point now; "
                    "unmount it, or start a new workspace"
                )
            return
        mount = mounts.holding(path, self.spec.mounts)
        if path in self.spec.lacking and mount.kind not in _BINDABLE:
            self.layout.warnings.append(
                f"{text.show(path)} ({text.show(mount.kind)}) cannot be shown copy-on-write, so "
                "it looks empty; --rw shows it, and writes through"
            )
        unshowable = mount.kind in mounts.NOT_FILES or path in self.spec.lacking
        if is_closed:
            self._rebuild(path, status, in_skeleton=in_skeleton, stored=stored, bare=False)
        elif path in self.pinned:
            self._layer(path, mode, mount, in_skeleton=in_skeleton, stored=stored)
        elif unshowable or (path in self.above_mounts and not self.spec.host.sees_below_mounts):
            self._rebuild(path, status, in_skeleton=in_skeleton, stored=stored, bare=unshowable)
        else:
            self._layer(path, mode, mount, in_skeleton=in_skeleton, stored=stored)

    def _layer(
        self, path: bytes, mode: int, mount: mounts.Mount, *, in_skeleton: bool, stored: bool
    ) -> None:
        source = self.spec.lower(path) if path in self.pinned else b""
        if mount.kind in _BINDABLE and not source:
            writes = BOUND
        elif b"ro" in mount.options:
            writes = READ_ONLY
        elif self._takes_writes(path, mode) or stored:
            writes = STORED
        elif in_skeleton and self._writable_in(path) is None:
            return
        else:
            writes = self.unwritable
        self.layout.layers.append(
            MountLayer(path, writes, mode, False, b"noexec" in mount.options, source)
        )
        for point in self._points_in(path):
            if source and not os.path.lexists(source + point[len(path) :]):
                continue  # It was mounted since the pin was taken.
            status = _lstat(point)
            if status is None or paths.enclosing(paths.parent(point), self.skipped):
                continue
            if stat.S_ISDIR(status.st_mode):
                self.place(point, status, in_skeleton=False, stored=stored or writes == STORED)
            elif stat.S_ISREG(status.st_mode) and point not in self.skipped:
                if not (self.tree and self.tree.replaced(point)):
                    self.layout.files.append(point)

    def _points_in(self, path: bytes) -> list[bytes]:
        """The outermost mounts and closed directories below a layer."""
        if path not in self.above_points:
            return []
        inner = {point for point in self.points if point != path and paths.within(point, path)}
        outermost = (point for point in inner if not paths.enclosing(paths.parent(point), inner))
        return sorted(point for point in outermost if not self._is_masked(point))

    def _is_masked(self, path: bytes) -> bool:
        kinds = self.spec.hidden.kinds
        return kinds.get(paths.enclosing(path, kinds) or b"") == MISSING

    def _writable_in(self, directory: bytes) -> tuple[bytes, ...] | None:
        if directory not in self.seen:
            last = _last_seen.get(directory, False)
            # A `RootFs` could refuse the run for a stale answer.
            if isinstance(last, bool) or self.spec.policy.rearranges:
                self.seen[directory] = _writable_entries(directory)
            else:
                self.seen[directory] = self.layout.presumed[directory] = last
        return self.seen[directory]

    def _takes_writes(self, path: bytes, mode: int) -> bool:
        """Whether the user can write anywhere in this layer. Plans the scaffold for that."""
        if self.spec.host.uid == 0:
            self.layout.scaffold.append(path)
            return True
        wanted = [anchor for anchor in self.anchors if paths.within(anchor, path)]
        if not mode & 0o200:
            wanted += self._writable_in(path) or ()
        if not (wanted or mode & 0o200 or (self.tree and self.tree.stat(path))):
            return False
        self.layout.scaffold.append(path)
        own = (self.spec.host.uid, self.spec.host.gid)
        for anchor in wanted:
            # Copy-up fails for a directory whose owner or group the user namespace does not map.
            for directory in (anchor, *paths.ancestors(anchor)):
                status = _lstat(directory) if directory != path else None
                if status is None or not stat.S_ISDIR(status.st_mode):
                    break
                if (status.st_uid, status.st_gid) != own:
                    self.layout.scaffold.append(directory)
                    break
        return True

    def _names(self, path: bytes, *, bare: bool) -> set[bytes]:
        if path in self.visibility.closed:
            return self.visibility.names_in(path)
        inside = paths.join(path, b"")
        names = {
            wanted[len(inside) :].partition(b"/")[0]
            for wanted in (*self.spec.mounts, *(() if bare else self.anchors))
            if wanted != path and wanted.startswith(inside)
        }
        with suppress(OSError):
            names.update(() if bare else os.listdir(path))
        return names

    def _rebuild(
        self, path: bytes, own: os.stat_result, *, in_skeleton: bool, stored: bool, bare: bool
    ) -> None:
        """With `bare`, show only the way to the mounts below."""
        mode, is_closed = permissions.effective_mode(path, own), path in self.visibility.closed
        children = [paths.join(path, name) for name in sorted(self._names(path, bare=bare))]
        children = [child for child in children if not self._is_masked(child)]
        writable = not bare and bool(mode & 0o200 or self.spec.host.uid == 0)
        changed = self.tree is not None and any(map(self.tree.replaced, children))
        if not in_skeleton:
            chain = list(paths.ancestors(path))[::-1]
            self.layout.skeleton.extend(
                SkeletonEntry(directory, DIRECTORY, 0o755) for directory in chain
            )
            self.layout.skeleton.append(SkeletonEntry(path, DIRECTORY, mode, status=own))
            if is_closed and (writable or changed or stored):
                stored = True
                self.layout.scaffold.append(path)
            writes = STORED if is_closed and stored else BOUND
            self.layout.layers.append(MountLayer(path, writes, mode, of_skeleton=True))
        elif (writable or changed) and not stored:
            stored = True
            self.layout.scaffold.append(path)
            self.layout.layers.append(MountLayer(path, STORED, mode, of_skeleton=True))
        elif path == paths.ROOT:
            writes = SEALED if self.unwritable == SEALED else BOUND
            self.layout.layers.append(MountLayer(path, writes, mode, of_skeleton=True))
        if writable and not is_closed and path in {self.spec.cwd, self.spec.home} - {paths.ROOT}:
            self.layout.warnings.append(
                f"a file system is mounted below {text.show(path)}, so the directories directly in "
                "it cannot be renamed or removed, and its files are a snapshot"
            )
        for child in children:
            status = _lstat(child)
            if status is None:
                continue
            if stat.S_ISDIR(status.st_mode):
                self.place(child, status, in_skeleton=True, stored=stored)
            else:
                self._leaf(child, status, writable=writable)

    def _can_copy(self, path: bytes, status: os.stat_result) -> bool:
        """A copy would lack the xattrs, and `apply` would then take them off the host's file."""
        uid = self.spec.host.uid
        # A container's root has no say over a file whose owner it does not map.
        is_readable = uid == status.st_uid or (uid == 0 and os.access(path, os.R_OK))
        if path in self.visibility.shown and status.st_mode & 0o100:
            if status.st_size > _MAX_COPIED_PROGRAM:
                return False  # Every start would pay for it.
        return status.st_size <= self.space and is_readable and not has_xattrs(path)

    def _leaf(self, path: bytes, status: os.stat_result, *, writable: bool) -> None:
        skeleton = self.layout.skeleton
        if stat.S_ISLNK(status.st_mode):
            skeleton.append(SkeletonEntry(path, LINK, target=os.readlink(path)))
        elif path in self.skipped or path in self.spec.policy.socket:
            skeleton.append(SkeletonEntry(path, SOCKET))
        elif not stat.S_ISREG(status.st_mode) or (self.tree and self.tree.replaced(path)):
            return
        elif mounts.holding(path, self.spec.mounts).kind in mounts.NOT_FILES:
            return
        elif writable and self._can_copy(path, status):
            self.space -= status.st_size
            skeleton.append(SkeletonEntry(path, COPY, stat.S_IMODE(status.st_mode), status=status))
        else:
            skeleton.append(SkeletonEntry(path, BIND))
            self.layout.files.append(path)


def _lstat(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def has_xattrs(path: bytes) -> bool:
    try:
        names = os.listxattr(path, follow_symlinks=False)
    except OSError:
        return False
    return any(name.startswith(("user.", "system.posix_acl_default")) for name in names)


def _writable_entries(directory: bytes) -> tuple[bytes, ...] | None:
    """None if the directory is empty."""
    try:
        with os.scandir(directory) as listing:
            entries = list(listing)
        inner = [entry.path for entry in entries if not entry.is_symlink()]
        found = tuple(path for path in inner if os.access(path, os.W_OK)) if entries else None
    except OSError:
        found = ()
    if len(_last_seen) >= _MAX_REMEMBERED:
        _last_seen.clear()
    _last_seen[directory] = found
    return found


def confirm(shape: Layout) -> bool:
    """Whether the host is as the survey presumed. Each directory is looked at, for the next one."""
    return {
        directory: _writable_entries(directory) for directory in shape.presumed
    } == shape.presumed


def _anchors(spec: SandboxSpec) -> set[bytes]:
    """Where users write. Nobody looks for such places deeper in other people's directories."""
    environ = os.environb
    named = [b"/tmp", b"/var/tmp", *environ.get(b"PATH", b"").split(b":")]
    named += [environ.get(name, b"") for name in (b"TMPDIR", b"XDG_RUNTIME_DIR")]
    policy = spec.policy
    named += policy.sources("cow")
    if policy.rootfs:
        named += [policy.rootfs + rest for rest in (b"", b"/tmp", b"/var/tmp", spec.home)]
    writable = [path for path in named if path.startswith(b"/") and os.access(path, os.W_OK)]
    found = {spec.cwd, spec.home, *map(os.path.realpath, writable)}
    return set(filter(spec.hidden.visibility.shows, found))


def survey(spec: SandboxSpec, tree: Tree) -> Layout:
    planner = _LayoutPlanner(spec, tree)
    planner.place(paths.ROOT, os.stat(paths.ROOT), in_skeleton=True, stored=False)
    if _is_shared(spec):
        planner.layout.warnings.append(
            f"files in {text.show(spec.cwd)} whose owner or group is not your own cannot be "
            "changed in the sandbox (EOVERFLOW); `newgrp GROUP` first makes a group your own"
        )
    return planner.layout


def _is_shared(spec: SandboxSpec) -> bool:
    """Whether the user works on files with an owner or group that a user namespace cannot map."""
    host, start = spec.host, os.stat(spec.cwd)
    foreign = host.uid != 0 and (start.st_uid, start.st_gid) != (host.uid, host.gid)
    return foreign and not start.st_mode & stat.S_ISVTX and os.access(spec.cwd, os.W_OK)


def _is_too_large_to_copy(path: bytes) -> bool:
    """Shown alone in a closed directory, such a file could only be read-only."""
    status = _lstat(path)
    is_large = status and stat.S_ISREG(status.st_mode) and status.st_size > _MAX_COPIED
    return bool(is_large) and os.access(path, os.W_OK) and not os.access(path, os.X_OK)


def is_unfaithful(spec: SandboxSpec) -> bool:
    """Whether overlays would fail the user in the home directory or the working directory."""
    bound = mounts.holding(spec.cwd, spec.mounts).kind in _BINDABLE
    if bound and os.access(spec.cwd, os.W_OK):
        return not paths.enclosing(spec.cwd, spec.policy.rw)
    if any(map(_is_too_large_to_copy, spec.hidden.visibility.shown)):
        return True
    if spec.host.sees_below_mounts:
        return False
    places = {spec.cwd, spec.home} - {paths.ROOT} - spec.hidden.visibility.closed
    above_mounts = places & paths.above(spec.mounts)
    return _is_shared(spec) or any(
        os.access(path, os.W_OK) and not paths.enclosing(path, spec.policy.rw)
        for path in above_mounts
    )
