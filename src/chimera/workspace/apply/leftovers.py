"""Warns where what an apply takes depends on something that it leaves in the workspace."""

import functools
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from chimera import paths, text
from chimera.workspace import groups, state
from chimera.workspace.changes import ADDED, REMOVED, Changes, Delta
from chimera.workspace.state import DIRECTORY, FILE, LINK

MAX_SCANNED = 50_000
"""How many of the project's entries on the host are looked at to find its symlinks."""
_MAX_HOPS = 40
_MAX_POINTER_SIZE = 4096


def warnings(
    changes: Changes,
    places: groups.ProjectPlaces,
    taken: list[Delta],
    left: list[Delta],
    *,
    plain: bool,
) -> list[str]:
    """A `plain` apply stands for the whole project, so the links that the host has count too."""
    if not left:
        return []
    view = _GuestView(changes, left)
    links = [d.path for d in taken if d.new.kind == LINK and places.in_project(d.path)]
    if plain and places.project != groups.NO_PROJECT:
        links += [link for link in _host_links(places) if link not in view.changed]
    broken = [(link, end) for link in links if (end := view.leads_to_left(link))]
    found = {
        "links lead to changes that stay in the workspace": broken,
        "git work trees are registered, but stay in the workspace": [
            *_work_trees(changes, taken, view)
        ],
        "files were moved out of the project, and the new copies stay in the workspace": [
            *_moved_out(changes, places, taken, left)
        ],
    }
    return [
        f"{what}: {text.some([f'{places.short(a)} -> {places.short(b)}' for a, b in pairs])}"
        for what, pairs in found.items()
        if pairs
    ]


class _GuestView:
    """Paths as the guest saw them."""

    def __init__(self, changes: Changes, left: list[Delta]) -> None:
        self._tree = changes.tree
        self.changed = {delta.path: delta for delta in changes.deltas}
        self.left = {delta.path for delta in left}
        self._above_left = paths.above(self.left)
        self._target = functools.cache(self._read_target)

    def _read_target(self, path: bytes) -> bytes | None:
        try:
            if delta := self.changed.get(path):
                return self._tree.readlink(path) if delta.new.kind == LINK else None
            return os.readlink(path)
        except OSError:
            return None

    def leads_to_left(self, link: bytes) -> bytes | None:
        place, name = paths.split(link)
        pending, hops = [name], 0
        while pending and hops <= _MAX_HOPS:
            name = pending.pop()
            if name in (b"", b".", b".."):
                place = paths.parent(place) if name == b".." else place
                continue
            path = paths.join(place, name)
            if path in self.left and self._is_no_directory(path):
                return path
            if target := self._target(path):
                pending += reversed(target.split(b"/"))
                place, hops = paths.ROOT if target.startswith(b"/") else place, hops + 1
            else:
                place = path
        if paths.within(link, place):
            return None  # A link to a directory above itself says nothing about what else is there.
        return place if place in self.left or place in self._above_left else None

    def _is_no_directory(self, path: bytes) -> bool:
        return path not in self.changed or self.changed[path].new.kind != DIRECTORY


def _host_links(places: groups.ProjectPlaces) -> Iterator[bytes]:
    """Those near the top come first. Repositories and dependencies are not entered."""
    pending, budget = deque([places.project]), MAX_SCANNED
    while pending:
        with suppress(OSError), os.scandir(pending.popleft()) as entries:
            for entry in entries:
                budget -= 1
                if budget < 0:
                    return
                if entry.is_symlink():
                    if places.in_project(entry.path):
                        yield entry.path
                elif entry.is_dir() and places.group(entry.path) == groups.PROJECT:
                    pending.append(entry.path)


def _work_trees(
    changes: Changes, taken: list[Delta], view: _GuestView
) -> Iterator[tuple[bytes, bytes]]:
    for delta in taken:
        if delta.path.endswith(b"/gitdir") and delta.new.kind == FILE:
            with suppress(OSError):
                size = min(delta.new.size, _MAX_POINTER_SIZE)
                pointer = state.read_file(changes.tree, delta.path, size).strip()
                entry = paths.normal(os.path.join(paths.parent(delta.path), pointer))
                if entry in view.left:
                    yield paths.parent(delta.path), paths.parent(entry)


def _moved_out(
    changes: Changes, places: groups.ProjectPlaces, taken: list[Delta], left: list[Delta]
) -> Iterator[tuple[bytes, bytes]]:
    """Deleted files of the user's whose content is in a file that is left."""
    deleted = {
        (base.size, base.digest): path
        for delta in taken
        if delta.kind == REMOVED and places.group(delta.path) == groups.PROJECT
        for path, base in ((delta.path, delta.base), *changes.bases.below(delta.path))
        if base.kind == FILE and base.size and base.digest
    }
    sizes = {size for size, _ in deleted}
    for delta in left:
        if delta.kind == ADDED and delta.new.kind == FILE and delta.new.size in sizes:
            digest = state.examined(changes.tree, delta.path, delta.new).digest
            if not places.is_own(delta.path) and (old := deleted.get((delta.new.size, digest))):
                yield old, delta.path
