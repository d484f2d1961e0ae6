"""Which group and ACLs an applied entry gets. See acl(5).

With an ACL, a mode's group bits are the ACL's mask, so dropping the ACL would hand them to the
group. But a review does not show ACLs. So a user or group that one names gets only what the host
already grants it, on an entry that the guest moved or replaced or by a directory's default, or what
everyone gets.
"""

import errno
import itertools
import os
import stat
import struct
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from chimera import paths
from chimera.linux import dirfd
from chimera.workspace import state
from chimera.workspace.changes import ADDED, REMOVED, Changes
from chimera.workspace.state import DIRECTORY, FILE, State
from chimera.workspace.tree import ACCESS_ACL, DEFAULT_ACL, raw_acl

_HEADER, _ENTRY = struct.pack("<I", 2), struct.Struct("<HHI")
_USER, _GROUP_OBJ, _GROUP, _OTHER = 0x02, 0x04, 0x08, 0x20


class AclEntry(NamedTuple):
    """One entry of a POSIX ACL, as the kernel's xattr has it."""

    tag: int
    rights: int
    id: int


Acl = tuple[AclEntry, ...]


def read(side: dirfd.DirCache, path: bytes, name: str) -> Acl:
    try:
        raw = raw_acl(dirfd.through_proc(*side.locate(path)), name)
    except (PermissionError, *dirfd.MISSING):
        return ()
    return tuple(map(AclEntry._make, _ENTRY.iter_unpack(raw[len(_HEADER) :])))


def limited(acl: Acl, granted: set[AclEntry], everyones: int) -> Acl:
    return tuple(
        each._replace(rights=each.rights & everyones)
        if each.tag in (_USER, _GROUP) and each not in granted
        else each
        for each in acl
    )


def mode_without(acl: Acl, mode: int) -> int:
    """A mode that gives nobody more than the ACL did."""
    mask = group = mode >> 3 & 7
    others = mode & 7
    for tag, rights, _ in acl:
        if tag in (_USER, _GROUP_OBJ):
            group &= rights
        if tag in (_USER, _GROUP):
            others &= rights & mask
    return mode & ~0o77 | group << 3 | others


class Acls:
    """Gives the staged entries of one apply their groups and ACLs."""

    def __init__(self, changes: Changes) -> None:
        self._changes, self._tree, self._host = changes, changes.tree, changes.host
        self._defaults: dict[bytes, Acl] = {}
        self._inherited_groups: dict[bytes, int] = {}

    def give(self, file: int | bytes, path: bytes, new: State, replaced: State | None) -> int:
        """To the staged version of `path`, after its directory. Returns the mode it may have."""
        staged, mode = os.stat(file), new.mode
        origin = self._origin(path, new)
        acl = self._access(path, new, origin, replaces=replaced is not None)
        if acl is not None and not _write(file, ACCESS_ACL, acl):
            mode = mode_without(acl, mode)
        if new.kind == DIRECTORY:
            self._give_default(file, path, origin)
            if acl:  # It has yet to be filled, and the ACL has set its mode.
                os.chmod(file, stat.S_IMODE(staged.st_mode))
        group = self._group(path, new, self._changes.on_host(origin) if origin else replaced)
        if os.geteuid() != 0 and group is not None and group != staged.st_gid:
            try:
                os.chown(file, -1, group)
            except OSError:
                mode &= ~0o070 | (mode & 7) << 3  # Those rights were for another group.
        return mode

    def _group(self, path: bytes, new: State, source: State | None) -> int | None:
        """None for the one that its directory hands down."""
        if source:
            return source.gid
        directory = paths.parent(path)
        if directory not in self._inherited_groups:
            above = os.fstat(self._tree.at(directory))
            hands_down = above.st_mode & stat.S_ISGID
            self._inherited_groups[directory] = above.st_gid if hands_down else os.getegid()
        is_moved = new.gid != self._inherited_groups[directory] and new.gid in self._moved_groups
        return new.gid if is_moved else None

    def _access(
        self, path: bytes, new: State, origin: bytes | None, *, replaces: bool
    ) -> Acl | None:
        """None for what the staged entry has inherited."""
        if (origin or replaces) and (hosts := read(self._host, origin or path, ACCESS_ACL)):
            return hosts
        default = self._default_above(path)
        if guests := read(self._tree, path, ACCESS_ACL):
            # What the host has taken off a file since the run is not granted any more.
            granted = set() if replaces else set(default)
            if any(each.tag in (_USER, _GROUP) and each not in granted for each in guests):
                return limited(guests, granted | self._moved_entries, new.mode & 7)
            return guests
        if default and (origin or replaces or read(self._tree, paths.parent(path), DEFAULT_ACL)):
            return ()
        return None  # The tree may have no ACLs at all, as after an import.

    def _give_default(self, file: int | bytes, path: bytes, origin: bytes | None) -> None:
        wanted = inherited = self._default_above(path)
        if origin:
            wanted = read(self._host, origin, DEFAULT_ACL)
        elif (guests := read(self._tree, path, DEFAULT_ACL)) and guests != inherited:
            everyones = next(each.rights for each in guests if each.tag == _OTHER)
            wanted = limited(guests, {*inherited, *self._moved_entries}, everyones)
        elif inherited and not guests and read(self._tree, paths.parent(path), DEFAULT_ACL):
            wanted = ()
        is_given = wanted == inherited or _write(file, DEFAULT_ACL, wanted)
        self._defaults[path] = wanted if is_given else ()

    def _default_above(self, path: bytes) -> Acl:
        directory = paths.parent(path)
        if directory not in self._defaults:
            self._defaults[directory] = read(self._host, directory, DEFAULT_ACL)
        return self._defaults[directory]

    def _origin(self, path: bytes, new: State) -> bytes | None:
        """The host's entry that this one is, under another name. A move keeps the time."""
        alike = self._replaced.get(_identity(new), [])
        if len(alike) > 1 and new.kind == FILE:
            digest = state.examined(self._tree, path, new).digest
            alike = self._by_digest.get((new.mtime, digest), [])
        is_plain = len(alike) == 1 and alike[0] != path
        return alike[0] if is_plain and self._changes.on_host(alike[0]).kind == new.kind else None

    @cached_property
    def _by_digest(self) -> dict[tuple[int, str], list[bytes]]:
        found: dict[tuple[int, str], list[bytes]] = {}
        for path in itertools.chain(*self._replaced.values()):
            base = self._changes.bases.of(path)
            found.setdefault((base.mtime, base.digest), []).append(path)
        return found

    @cached_property
    def _moved_groups(self) -> set[int]:
        return {self._changes.bases.of(p).gid for some in self._replaced.values() for p in some}

    @cached_property
    def _replaced(self) -> dict[tuple[object, ...], list[bytes]]:
        found: dict[tuple[object, ...], list[bytes]] = {}
        for delta in self._changes.deltas:
            if delta.kind != ADDED:
                below = self._changes.bases.below(delta.path) if delta.kind == REMOVED else ()
                for path, base in ((delta.path, delta.base), *below):
                    if base.kind in (FILE, DIRECTORY):
                        found.setdefault(_identity(base), []).append(path)
        return found

    @cached_property
    def _moved_entries(self) -> set[AclEntry]:
        """For an entry that was also edited, so that its origin cannot be told."""
        return {
            entry
            for some in self._replaced.values()
            for path in some
            for name in (ACCESS_ACL, DEFAULT_ACL)
            for entry in read(self._host, path, name)
        }


def _identity(entry: State) -> tuple[object, ...]:
    return entry.kind, entry.mtime, entry.size if entry.kind == FILE else 0


def _write(file: int | bytes, name: str, acl: Acl) -> bool:
    """Returns whether the file system took it."""
    try:
        if acl:
            os.setxattr(file, name, _HEADER + b"".join(_ENTRY.pack(*each) for each in acl))
            return True
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
    with suppress(OSError):  # It has none.
        os.removexattr(file, name)
    return not acl
