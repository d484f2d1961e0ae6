"""Which changes an apply is asked to take."""

from __future__ import annotations

from collections.abc import Sequence

from chimera import paths, text
from chimera.errors import UsageError
from chimera.workspace.changes import ADDED, REMOVED, Changes, Delta, in_order
from chimera.workspace.review import groups
from chimera.workspace.state import ABSENT, FOLDER


def by_default(changes: Changes, places: groups.Places) -> list[Delta]:
    """All but the disposable, and the new folders that hold nothing else."""
    taken = []
    needed: set[bytes] = set()
    spared: set[bytes] = set()
    replaced = {delta.path for delta in changes.deltas if delta.kind != ADDED}
    for delta in reversed(changes.deltas):
        path = delta.path
        only_a_way = path in spared and path not in replaced
        if (places.is_disposable(path) or only_a_way) and path not in needed:
            spared.add(paths.parent(path))
        else:
            needed.update((path, paths.parent(path)))
            taken.append(delta)
    return taken[::-1]


def by_path(changes: Changes, wanted: Sequence[bytes]) -> list[Delta]:
    found = changes.within(wanted)
    touched = {above for delta in found for above in (delta.path, *paths.ancestors(delta.path))}
    for place in wanted:
        # One that is on the host and has no change was perhaps applied before.
        if place not in touched and changes.on_host(place).kind == ABSENT and changes.deltas:
            raise UsageError(
                f"the workspace has no change at {text.show(place)}; "
                "`chimera workspace diff` lists those it has"
            )
    return completed(changes, found)


def completed(changes: Changes, chosen: list[Delta]) -> list[Delta]:
    """With the new folders that the chosen changes lie in. Refuses part of a repository."""
    own = {delta.path for delta in chosen}
    above = {folder for delta in chosen for folder in paths.ancestors(delta.path)} - own
    made = {
        d.path
        for d in changes.deltas
        if d.path in above and d.kind == ADDED and d.new.kind == FOLDER
    }
    whole = in_order([*chosen, *(delta for delta in changes.deltas if delta.path in made)])
    repositories = {repository for path in own if (repository := groups.repository(path))}
    others = [delta for delta in changes.deltas if delta.path not in own] if repositories else []
    split = {groups.repository(delta.path) for delta in others}
    deleted = {delta.path for delta in others if delta.kind == REMOVED}
    for repository in sorted(repositories):
        in_deleted = paths.enclosing(repository, deleted) and not paths.enclosing(repository, own)
        if repository in split or (in_deleted and repository not in made):
            raise UsageError(
                f"{text.show(repository)} is applied whole or not at all, since half a "
                "repository can be broken; give that path instead"
            )
    return whole
