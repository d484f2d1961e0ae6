"""Holds the tree against a newer pin, and merges what both sides changed."""

import os
from collections.abc import Container

from chimera import paths
from chimera.linux import dirfd
from chimera.workspace import linediff, state
from chimera.workspace.bases import MAX_COPIED
from chimera.workspace.changes import REMOVED, Changes, Delta
from chimera.workspace.pins import Pin, pin_store
from chimera.workspace.state import ABSENT, DIRECTORY, FILE, State
from chimera.workspace.tree import Tree, substitutes

_BOTH = "changed on both sides"


class FileMerge:
    """Brings the workspace's files up to a newer pin, and collects the conflicts."""

    def __init__(self, changes: Changes, pin: Pin, newer: dirfd.DirCache, draft: Tree) -> None:
        """`newer` is the pin's tree. `draft` is a copy of the workspace's, and gets the result."""
        self._changes, self._pin, self._newer, self._draft = changes, pin, newer, draft
        self._sources = pin_store.sources(pin)
        self.conflicts: dict[bytes, str] = {}
        self.merged: list[bytes] = []

    def run(self, passed_over: Container[bytes]) -> None:
        changes = self._changes
        added = {delta.path for delta in changes.deltas if delta.kind != REMOVED}
        for delta in changes.deltas:
            if self._pin.holds(delta.path) and delta.path not in passed_over:
                self._change(delta, is_replaced=delta.path in added)
        for path in sorted(changes.unchanged, reverse=True):
            if self._pin.holds(path) and path not in passed_over:
                self._copy(path, changes.unchanged[path])

    def _theirs(self, path: bytes) -> State:
        return state.examined(self._newer, path, state.of(self._newer.stat(path)))

    def _is_as(self, path: bytes, theirs: State, base: State) -> bool:
        if theirs.kind == base.kind == FILE and not base.digest:
            return self._sources.get(path, ())[:4] == (base.inode, *base[2:5])
        return theirs.kind == base.kind and (base.kind == ABSENT or state.same(theirs, base))

    def _change(self, delta: Delta, *, is_replaced: bool) -> None:
        path, new, base, theirs = delta.path, delta.new, delta.base, self._theirs(delta.path)
        if delta.kind == REMOVED:
            if theirs.kind == ABSENT and not is_replaced:
                self._remove(path)
            elif theirs.kind != ABSENT and not self._is_whole(path, theirs, base):
                self.conflicts[path] = "deleted here, and changed on the host"
        elif new.kind == theirs.kind == DIRECTORY:
            if base.kind == ABSENT:  # overlayfs marks a new directory as hiding what lies below.
                self._draft.set_opaque(path, False)
        elif not self._is_as(path, theirs, base) and not (
            new.kind == DIRECTORY and theirs.kind == ABSENT
        ):
            self._merge(path, base, theirs, state.examined(self._changes.tree, path, new))

    def _is_whole(self, top: bytes, theirs: State, base: State) -> bool:
        """Whether the host has added and changed nothing at or below this path."""
        pending = [(top, theirs, base)]
        for path, now, then in pending:
            if not self._is_as(path, now, then):
                return False
            for name in self._newer.names(path) if now.kind == DIRECTORY else ():
                if self._pin.holds(inner := paths.join(path, name)):
                    pending.append((inner, self._theirs(inner), self._changes.bases.of(inner)))
        return True

    def _merge(self, path: bytes, base: State, theirs: State, new: State) -> None:
        if state.same(theirs, new):
            return
        content = self._merged(path, base, theirs, new)
        if content is None or len({base.mode, theirs.mode, new.mode}) == 3:
            reasons = {theirs.kind: "deleted on the host", base.kind: "made on the host too"}
            self.conflicts[path] = reasons.get(ABSENT, _BOTH)
            return
        status = self._draft.stat(path)
        assert status
        mode = theirs.mode if new.mode == base.mode else new.mode
        substitutes.write(self._draft, path, content, status, mode)
        directory, name = self._draft.locate(path)
        os.utime(name, dir_fd=directory, follow_symlinks=False)
        self.merged.append(path)

    def _merged(self, path: bytes, base: State, theirs: State, new: State) -> bytes | None:
        if not base.kind == theirs.kind == new.kind == FILE or base.xattrs or new.xattrs:
            return None
        if max(theirs.size, new.size) > 8 * MAX_COPIED or theirs.xattrs:
            return None
        ours = state.read_file(self._changes.tree, path, new.size)
        others = state.read_file(self._newer, path, theirs.size)
        if state.same_content(theirs, base) or state.same_content(new, base):
            return ours if state.same_content(theirs, base) else others
        first = self._changes.bases.content(path, base)
        if first is None or not (linediff.is_text(ours) and linediff.is_text(others)):
            return None
        return linediff.merge(first, ours, others)

    def _copy(self, path: bytes, base: State) -> None:
        """One that the guest never changed must not turn into a change of the host's work."""
        theirs, draft = self._theirs(path), self._draft
        if draft.stat(path) is None:
            return
        if path in self._changes.covering and base.kind == theirs.kind == DIRECTORY:
            names = (paths.join(path, name) for name in self._newer.names(path))
            if any(self._changes.bases.of(inner).kind == ABSENT for inner in names):
                self.conflicts[path] = "replaced here, and added to on the host"
        if self._is_as(path, theirs, base):
            return
        if paths.parent(path) in self._changes.covering and theirs.kind != ABSENT:
            self.conflicts[path] = _BOTH
        elif base.kind != DIRECTORY or not draft.names(path):
            self._remove(path)
        elif theirs.kind == DIRECTORY:
            draft.chmod(path, theirs.mode)
        elif theirs.kind != ABSENT:
            self.conflicts[path] = "the host has no directory here any more"

    def _remove(self, path: bytes) -> None:
        if self._draft.stat(path):
            dirfd.remove_tree(self._draft.writable(paths.parent(path)), paths.split(path)[1])
            self._draft.forget(path)
