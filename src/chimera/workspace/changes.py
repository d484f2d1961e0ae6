"""What the guest changed: the tree held against its bases."""

import os
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from chimera import paths
from chimera.linux import dirfd
from chimera.workspace import gitindex, state
from chimera.workspace.bases import Bases
from chimera.workspace.bases.walk import WalkEntry, walk
from chimera.workspace.state import ABSENT, DELETED, DIRECTORY, FILE, OTHER, UNKNOWN, State
from chimera.workspace.tree import Tree, user_xattrs

ADDED, MODIFIED, REMOVED = "A", "M", "D"
_GONE = State(DELETED)


class Delta(NamedTuple):
    """One path that the guest added, modified or deleted."""

    path: bytes
    kind: str
    new: State
    base: State


def _order(delta: Delta) -> tuple[bytes, bool]:
    return delta.path, delta.kind != REMOVED


class Changes:
    """All the deltas of a workspace.

    A deleted directory is one delta. A change between directory and file is a D and then an A.
    """

    def __init__(
        self,
        tree: Tree,
        host: dirfd.DirCache,
        bases: Bases,
        hidden: frozenset[bytes],
        *,
        live: bool = False,
        tick: Callable[[], None] = lambda: None,
        known: list[Delta] | None = None,
    ) -> None:
        """With deltas that are `known`, the tree is not walked, and only `deltas` is filled."""
        self.tree, self.host, self.bases, self.hidden = tree, host, bases, hidden
        self.deltas: list[Delta] = []
        self.unchanged: dict[bytes, State] = {}
        """The tree's other entries, each with its base: copied up, but as they were."""
        self.covering: set[bytes] = set()
        """The tree's directories through which nothing of the host's shows."""
        self.read_only: dict[bytes, int] = {}
        """The modes of the tree's directories that their owner may not write to."""
        self.links: dict[int, list[bytes]] = {}
        """The names of each of the tree's files that has several."""
        self.holds_xattrs = state.holds_xattrs(tree)
        if known is not None:
            self.deltas = known
            return
        for entry in walk(tree, bases, live=live):
            tick()
            try:
                self._compare(entry)
            except dirfd.MISSING:
                if not live:
                    raise
        self._find_joined()
        self.deltas.sort(key=itemgetter(0))  # It is stable, so a D stays before its A.

    def on_host(self, path: bytes) -> State:
        """What is there now. A hidden or closed path looks empty, and is never read."""
        try:
            hidden = paths.enclosing(path, self.hidden) or self._was_never_seen(path)
            return state.NOTHING if hidden else state.of(self.host.stat(path))
        except PermissionError:
            return state.NOTHING

    def _was_never_seen(self, path: bytes) -> bool:
        """An earlier run may have been shown what the last one was not."""
        is_closed = not self.tree.visibility.shows(path)
        return is_closed and self.bases.of(path).kind in (ABSENT, UNKNOWN)

    def _compare(self, entry: WalkEntry) -> None:
        path, new, recorded, _, status = entry
        old = base = recorded or state.UNPROVEN
        if new.kind == FILE and status.st_nlink == 1 and base.kind in (FILE, ABSENT):
            if base.kind == ABSENT or self._differs(path, new, base):  # the bulk, so kept short
                kind = ADDED if base.kind == ABSENT else MODIFIED
                self.deltas.append(tuple.__new__(Delta, (path, kind, new, base)))
            else:
                self.unchanged[path] = base
            return
        if new.kind == OTHER:
            new = _GONE  # A socket means nothing once its server has ended.
        if base.kind == UNKNOWN or (base.kind == ABSENT and entry.new.kind == DELETED):
            old = state.examined(self.host, path, self.on_host(path))
            base = state.UNPROVEN._replace(rest=base.rest) if old.kind != ABSENT else base
        if new.kind == FILE and status.st_nlink > 1:
            self.links.setdefault(new.inode, []).append(path)
        if new.kind == DIRECTORY and not new.mode & 0o200:
            self.read_only[path] = new.mode
        if new.kind == DIRECTORY and entry.covers:
            self.covering.add(path)
            if old.kind == DIRECTORY:
                self._find_left_out(path)

        if new.kind == DELETED:
            kinds = "" if old.kind in (ABSENT, entry.new.kind) else REMOVED
        elif old.kind == ABSENT:
            kinds = ADDED
        elif (old.kind == DIRECTORY) != (new.kind == DIRECTORY):
            kinds = REMOVED + ADDED
        else:
            kinds = MODIFIED if self._differs(path, new, old) else ""
        for kind in kinds:
            self.deltas.append(Delta(path, kind, _GONE if kind == REMOVED else new, base))
        if not kinds:
            self.unchanged[path] = base

    def _find_left_out(self, directory: bytes) -> None:
        for path in self.bases.children(directory):
            base = self.bases.records[path]
            if base.kind == UNKNOWN and self.on_host(path).kind == ABSENT:
                continue
            if self.tree.stat(path) is None:
                self.deltas.append(Delta(path, REMOVED, _GONE, base))

    def _differs(self, path: bytes, new: State, old: State) -> bool:
        if new.kind != old.kind or not state.same_attributes(new, old):
            return True
        if new.kind == DIRECTORY:
            return self.holds_xattrs and state.examined(self.tree, path, new).xattrs != old.xattrs
        if new.kind == FILE and new.size != old.size and not gitindex.is_index(path):
            return True
        if new.kind == FILE and not old.digest:
            intact = state.is_still(self.host, path, self.on_host(path), old)
            readable = intact and state.allows(self.host, path, os.R_OK)
            return not (readable and state.equal_files(self.tree, self.host, path))
        if new.kind != FILE:
            return not state.same_content(state.examined(self.tree, path, new), old)
        try:
            fd = self.tree.open(path)
        except PermissionError:
            return True  # closed by a guest that is still running
        try:
            if state.hash_open_file(path, fd, new.size) != old.digest:
                return True
            return self.holds_xattrs and state.hash_xattrs(user_xattrs(fd)) != old.xattrs
        finally:
            os.close(fd)

    def _find_joined(self) -> None:
        """Two equal files that became one file with two names: the second has changed."""
        for names in self.links.values():
            same = sorted(path for path in names if self.unchanged.get(path, _GONE).kind == FILE)
            for path in same[1:]:
                status = self.tree.stat(path)
                if status and self.unchanged[path].inode != self.unchanged[same[0]].inode:
                    new = state.in_tree(self.tree, status)
                    self.deltas.append(Delta(path, MODIFIED, new, self.unchanged.pop(path)))

    def within(self, places: Sequence[bytes]) -> list[Delta]:
        """The deltas at or below any of `places`; all of them if there are none."""
        if not places:
            return self.deltas
        wanted = set(places)
        found = [delta for delta in self.deltas if paths.enclosing(delta.path, wanted)]
        deleted = {delta.path for delta in self.deltas if delta.kind == REMOVED}
        for place in wanted - {paths.ROOT}:
            above = paths.parent(place)
            inside = paths.enclosing(above, deleted) and not paths.enclosing(above, wanted)
            base = self.bases.records.get(place, state.NOTHING)
            if inside and base.kind != ABSENT:
                found.append(Delta(place, REMOVED, _GONE, base))
        return in_order(found)


def in_order(deltas: Iterable[Delta]) -> list[Delta]:
    return sorted(deltas, key=_order)
