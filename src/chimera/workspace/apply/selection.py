"""Which changes an apply is asked to take."""

from collections.abc import Sequence

from chimera import paths, text
from chimera.errors import UsageError
from chimera.workspace import groups
from chimera.workspace.changes import ADDED, REMOVED, Changes, Delta, in_order
from chimera.workspace.git import layout
from chimera.workspace.state import ABSENT, DIRECTORY, LINK


def by_default(changes: Changes, places: groups.ProjectPlaces) -> list[Delta]:
    """The project and its repository. Of the directories above, only those that are simply new."""
    own = [delta for delta in changes.deltas if places.is_own(delta.path)]
    if not own:
        return []
    above = set(paths.ancestors(places.project))
    above -= {delta.path for delta in changes.deltas if delta.kind != ADDED}
    made = [d for d in changes.deltas if d.path in above and d.new.kind == DIRECTORY]
    return in_order([*made, *own]) if made else own


def by_path(changes: Changes, places: groups.ProjectPlaces, wanted: Sequence[bytes]) -> list[Delta]:
    found = changes.within(wanted)
    touched = {above for delta in found for above in (delta.path, *paths.ancestors(delta.path))}
    for place in wanted:
        # One that is on the host and has no change was perhaps applied before.
        if place not in touched and changes.on_host(place).kind == ABSENT and changes.deltas:
            raise UsageError(
                f"the workspace has no change at {text.show(place)}; "
                "`chimera workspace diff` lists those it has"
            )
    # A path that leads through a directory where the host has a symlink names that replacement too.
    links = {d.path for d in changes.deltas if d.kind == REMOVED and d.base.kind == LINK}
    links = (links & touched) - {delta.path for delta in found}
    found = in_order([*found, *(delta for delta in changes.deltas if delta.path in links)])
    return completed(changes, places, found)


def completed(changes: Changes, places: groups.ProjectPlaces, chosen: list[Delta]) -> list[Delta]:
    """With the new directories that the chosen changes lie in.

    Refuses part of a repository, and a choice that would take a deletion along.
    """
    own = {delta.path for delta in chosen}
    above = {directory for delta in chosen for directory in paths.ancestors(delta.path)} - own
    made = {
        d.path
        for d in changes.deltas
        if d.path in above and d.kind == ADDED and d.new.kind == DIRECTORY
    }
    for delta in changes.deltas:
        if delta.kind == REMOVED and delta.path in made:
            raise UsageError(
                f"the new directory {text.show(delta.path)} replaces a file of the host's, so what "
                "it holds cannot be applied alone; take that path too"
            )
    whole = in_order([*chosen, *(delta for delta in changes.deltas if delta.path in made)])

    def unit(path: bytes) -> bytes | None:
        repository = places.repository(path)
        return None if repository is None or layout.is_setting(path) else repository

    repositories = {repository for path in own if (repository := unit(path))}
    others = [delta for delta in changes.deltas if delta.path not in own] if repositories else []
    split = {unit(delta.path) for delta in others}
    deleted = {delta.path for delta in others if delta.kind == REMOVED}
    for repository in sorted(repositories):
        in_deleted = paths.enclosing(repository, deleted) and not paths.enclosing(repository, own)
        if repository in split or (in_deleted and repository not in made):
            raise UsageError(
                f"{text.show(repository)} is applied whole or not at all, since half a "
                "repository can be broken; give that path instead"
            )
    return whole
