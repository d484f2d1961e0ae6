"""Records bases after the fact, where a pin or a `HostSnapshot` proves them. It never guesses."""

import os
from collections.abc import Iterator
from functools import cached_property

from chimera import paths
from chimera.linux.dirfd import MISSING, DirCache
from chimera.workspace import pins, state
from chimera.workspace.bases import MAX_COPIED, Bases, revisions
from chimera.workspace.bases.walk import WalkEntry, walk
from chimera.workspace.host_snapshot import HostSnapshot
from chimera.workspace.state import ABSENT, DELETED, DIRECTORY, FILE, UNKNOWN, State
from chimera.workspace.tree import Tree


class PinBases:
    """Bases for the paths that a pin holds. The guest saw the pin, so they need no proof."""

    def __init__(self, workspace: int, bases: Bases) -> None:
        self._pin, self._bases = pins.of(workspace), bases

    def holds(self, path: bytes) -> bool:
        return self._pin is not None and self._pin.holds(path)

    def _open_pin(self) -> DirCache:
        assert self._pin
        return DirCache(self._pin.tree)

    @cached_property
    def _sources(self) -> dict[bytes, tuple[int, ...]]:
        from chimera.workspace.pins import pin_store

        assert self._pin
        return pin_store.sources(self._pin)

    def base(self, path: bytes, new: State, *, keeps_copy: bool) -> State:
        with self._open_pin() as side:
            base = state.examined(side, path, state.of(side.stat(path)))
            if base.kind != FILE:
                return base
            if not base.digest and (source := self._sources.get(path)):
                return base._replace(inode=source[0], ctime=source[3])  # It is known by these.
            if keeps_copy and new.kind != DELETED and base.size <= MAX_COPIED:
                return self._bases.with_copy(path, base, state.read_file(side, path, base.size))
            return base

    def names(self, directory: bytes) -> tuple[set[bytes], str]:
        """And what any other name there was."""
        with self._open_pin() as side:
            return set(side.names(directory)), ABSENT


# Deleting a home directory must not make the exit read all of it. Deleted files past this much are
# known by inode, size and time, so for them a touch on the host counts as a conflict.
_MAX_DELETED_HASHED = 1 << 30
_MAX_HASHED_LIVE = 4 << 20

COPIED, APPENDED, REPLACED = "copied", "appended", "replaced"


class BaseRecorder:
    """Gives the tree's entries their bases, from the pin or else from the host."""

    def __init__(
        self,
        tree: Tree,
        host: DirCache,
        bases: Bases,
        snapshot: HostSnapshot,
        hidden: frozenset[bytes],
    ) -> None:
        self._tree, self._host, self._bases = tree, host, bases
        self._snapshot = snapshot
        self._pinned = PinBases(tree.workspace, bases)
        self._hidden, self._visibility = hidden, tree.visibility
        self._hash_budget = _MAX_DELETED_HASHED
        self._same: dict[tuple[bytes, int], bool] = {}
        self.keeps_copies = True

    def record(self, *, live: bool = False, brief: bool = False) -> Iterator[WalkEntry]:
        """Give every entry a base, yielding each. With `brief`, long work is left for later."""
        for entry in walk(self._tree, self._bases, live=live):
            path, base = entry.path, entry.base
            if base is None and not (brief and self._is_long(entry)):
                base = self._capture(path, entry.new)
                self._bases.add(path, base)
            if base and entry.covers and base.kind in (DIRECTORY, UNKNOWN) and not base.rest:
                for _ in self._list(path):
                    if brief:
                        yield entry
            yield entry

    def observe(self, path: bytes, fate: str) -> None:
        """For an engine that sees a change coming.

        The guest may have read an older file than the one that it gets a copy of, and may write
        from that. So a file's base needs its usual proof, whatever its fate.
        """
        if self._pinned.holds(path):
            self._bases.add(path, self._capture(path, State(DELETED if fate == DELETED else FILE)))
            return
        now = self._look(path)
        if now.kind == DIRECTORY and os.geteuid() in (0, now.uid):
            self._bases.add(path, state.examined(self._host, path, now))
        elif now.kind not in (DIRECTORY, ABSENT, FILE) and fate in (COPIED, APPENDED):
            self._bases.add(path, self._leaf(path, now, now) or state.UNPROVEN)
        elif now.kind not in (DIRECTORY, ABSENT):
            self._bases.add(path, self._capture(path, State(DELETED) if fate == DELETED else now))
            if fate == APPENDED and self._bases.is_undecided(path):
                self._allow_appending(path)

    def _allow_appending(self, path: bytes) -> None:
        """Whatever the file held at first, it will do if the guest only adds to the host's."""
        earlier, later = self._bases.revisions[path]
        if earlier.kind == UNKNOWN or earlier.copy < 0:
            self._bases.add_revision(path, state.NOTHING, later)

    def base_now(self, path: bytes) -> State:
        """Of a file in the tree, while guests are at work. It is recorded if it was not yet."""
        status = self._tree.stat(path)
        if status is None or self._tree.replaced(paths.parent(path)):
            return state.UNPROVEN
        if path not in self._bases.records:
            self._bases.add(path, self._capture(path, state.in_tree(self._tree, status)))
        if not self._bases.is_undecided(path):
            return self._bases.records[path]
        return revisions.base_of(self._tree, self._bases, path) or state.UNPROVEN

    def decide(self) -> None:
        """Give a base to each file that the host changed during the run, where its content can."""
        if self._bases.revisions:
            for path, base in list(revisions.resolved(self._tree, self._bases)):
                self._bases.add(path, base)

    def _is_long(self, entry: WalkEntry) -> bool:
        now = self._look(entry.path)
        return now.kind == FILE and now.size > _MAX_HASHED_LIVE

    def _look(self, path: bytes) -> State:
        try:
            return state.of(self._host.stat(path) if self._visibility.shows(path) else None)
        except PermissionError:
            return state.UNPROVEN

    def _is_same_directory(self, directory: bytes) -> bool:
        """The answer holds for one inode, since the user can swap the directory between two
        steps."""
        key = (directory, os.fstat(self._host.at(directory)).st_ino)
        if key not in self._same:
            self._same[key] = self._snapshot.is_same_directory(self._host, directory)
        return self._same[key]

    def _capture(self, path: bytes, new: State) -> State:
        if paths.enclosing(path, self._hidden):
            return state.UNPROVEN
        if self._pinned.holds(path):
            return self._pinned.base(path, new, keeps_copy=self.keeps_copies)
        if not self._visibility.shows(path):
            return state.NOTHING  # To the guest it was absent, so whatever is there is a conflict.
        try:
            status = self._host.stat(path)
            now = state.of(status)
            if status and now.kind == DIRECTORY:
                # Another user's directory needs no proof, since the guest had only a stand-in.
                stands_in = new.kind == DIRECTORY and os.geteuid() not in (0, now.uid)
                if stands_in or self._is_same_directory(path):
                    return self._directory(path, status, new)
            elif status and self._is_same_directory(paths.parent(path)):
                proven = self._leaf(path, now, new) if self._snapshot.is_old(status) else None
                proven = proven or self._git_index(path)
                if proven and not self._was_written_in_memory(path, proven):
                    return proven
            was_absent = self._snapshot.was_absent(self._host, path, absent_now=status is None)
            if now.kind == FILE or path in self._snapshot.originals:
                earlier = state.NOTHING if was_absent else self._original(path)
                later = self._leaf(path, now, new) if now.kind == FILE else None
                self._bases.add_revision(path, earlier, later or state.UNPROVEN)
            # The guest can only have deleted what it saw, whatever was there at first.
            if new.kind != DELETED and was_absent:
                return state.NOTHING
        except (PermissionError, *MISSING):
            pass
        return state.UNPROVEN

    def _was_written_in_memory(self, path: bytes, now: State) -> bool:
        """A write through a shared mapping may move no time."""
        _, content, _ = self._snapshot.originals.get(path, (None, None, None))
        return content is not None and now.digest not in ("", state.hash_content(path, content))

    def _original(self, path: bytes) -> State:
        if path not in self._snapshot.originals:
            return state.UNPROVEN
        status, content, xattrs = self._snapshot.originals[path]
        if content is None:
            return state.of(status)
        digest = state.hash_content(path, content)
        first = state.of(status)._replace(digest=digest, xattrs=state.hash_xattrs(xattrs))
        return self._bases.with_copy(path, first, content)

    def _directory(self, path: bytes, status: os.stat_result, new: State) -> State:
        base = state.examined(self._host, path, state.of(status))
        if new.kind != DIRECTORY:
            if self._snapshot.is_old(status):
                return base
            mode = self._snapshot.mode(path)
            return state.UNPROVEN if mode is None else base._replace(mode=mode, xattrs="")
        xattrs = state.examined(self._tree, path, new).xattrs
        if os.geteuid() not in (0, base.uid):
            # An engine stood a directory of the user's in for it. Its mode is not the guest's
            # doing.
            return base._replace(mode=new.mode, xattrs=xattrs)
        if self._snapshot.is_old(status):
            return base
        if xattrs != base.xattrs:
            # Either side may have set them. If the tree has none, the host's simply stay.
            base = base._replace(xattrs=xattrs and UNKNOWN)
        if not state.same_attributes(base._replace(mode=new.mode), new):
            return state.UNPROVEN  # Either side may have changed the owner.
        if base.mode == new.mode:
            return base
        mode = self._snapshot.mode(path)
        return state.UNPROVEN if mode is None else base._replace(mode=mode)

    def _leaf(self, path: bytes, now: State, new: State) -> State | None:
        if new.kind == DELETED and now.kind == FILE:
            if now.size > self._hash_budget:
                return now
            self._hash_budget -= now.size
        base = state.examined(self._host, path, now)
        is_small = now.size <= MAX_COPIED
        if self.keeps_copies and new.kind == now.kind == FILE and base.digest and is_small:
            base = self._bases.with_copy(path, base, state.read_file(self._host, path, now.size))
        return base if self._look(path)[:6] == now[:6] else None

    def _git_index(self, path: bytes) -> State | None:
        """Git replaces its index and never edits it, so the one held open is the original."""
        held = self._snapshot.git_index
        if held is None or held[0] != path:
            return None
        first = state.of(os.fstat(held[1]))
        if first.mtime > self._snapshot.began:
            return None
        return first._replace(digest=state.hash_open_file(path, held[1], first.size))

    def _list(self, top: bytes) -> Iterator[None]:
        """Record all that the host has below a directory which the guest deleted or replaced."""
        pending = [top]
        listed = []
        while pending:
            directory = pending.pop()
            names, rest = self._names(directory)
            for name in names:
                path = paths.join(directory, name)
                base = self._bases.records.get(path)
                if base is None and path not in self._hidden:
                    status = self._tree.stat(path)
                    new = state.in_tree(self._tree, status) if status else State(DELETED)
                    base = self._capture(path, new)
                    self._bases.add(path, base)
                if base and base.kind in (DIRECTORY, UNKNOWN) and not base.rest:
                    pending.append(path)
                yield
            listed.append((directory, rest))
        # The mark goes on last, so that a listing which was cut short is made again.
        for directory, rest in reversed(listed):
            self._bases.add(directory, self._bases.of(directory)._replace(rest=rest))

    def _names(self, directory: bytes) -> tuple[set[bytes], str]:
        if paths.enclosing(directory, self._hidden):
            return set(), UNKNOWN
        if self._pinned.holds(directory):
            return self._pinned.names(directory)
        if not self._visibility.shows_whole(directory):
            return self._visibility.names_in(directory), ABSENT
        try:
            names = set(self._host.names(directory))
            status = os.fstat(self._host.at(directory))
        except OSError:
            return set(), UNKNOWN
        first = self._snapshot.names(directory)
        if first is not None:
            return names.union(first), ABSENT
        whole = self._snapshot.is_old(status) and self._is_same_directory(directory)
        return names, ABSENT if whole else UNKNOWN
