"""Changes in few words: the line that ends a run, and `diff --stat`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from chimera import paths, text
from chimera.linux import host
from chimera.workspace.changes import ADDED, MODIFIED, REMOVED, Changes, Delta
from chimera.workspace.review import groups
from chimera.workspace.state import FOLDER

_WORDS = {ADDED: "added", MODIFIED: "modified", REMOVED: "deleted"}
# More additions and modifications than this in a group are shown by folder.
_MOST_LISTED = 40


def counts(deltas: Iterable[Delta]) -> str:
    kinds = Counter(delta.kind for delta in deltas)
    return ", ".join(f"{kinds[kind]:,} {word}" for kind, word in _WORDS.items() if kinds[kind])


def one_line(deltas: list[Delta], project: bytes) -> str:
    places = groups.Places(project, host.home())
    deleted = [
        label(delta, places)
        for delta in deltas
        if delta.kind == REMOVED and places.group(delta.path) == groups.PROJECT
    ]
    return counts(deltas) + (f" ({text.some(deleted, 3)})" if deleted else "")


def short(path: bytes, places: groups.Places) -> str:
    if places.in_project(path) and places.project != paths.ROOT:
        return text.show(paths.relative(path, places.project) or b".")
    if paths.within(path, places.home) and places.home == host.home() != paths.ROOT:
        return "~/" + text.show(paths.relative(path, places.home))
    return text.show(path)


def label(delta: Delta, places: groups.Places) -> str:
    is_folder = (delta.base if delta.kind == REMOVED else delta.new).kind == FOLDER
    return short(delta.path, places).rstrip("/") + "/" * is_folder


def bundle(path: bytes, group: str, places: groups.Places) -> bytes | None:
    """The folder under which a change in a bulky group is counted."""
    if group == groups.GIT:
        return groups.repository(path)
    if group == groups.DEPENDENCIES:
        return places.bulky_root(path)
    return places.scratch_root(path) if group == groups.SCRATCH else None


def stat(
    changes: Changes, deltas: list[Delta], places: groups.Places, risks: dict[bytes, str]
) -> Iterator[tuple[str, str]]:
    """Lines, each with the kind of change or the style that colours it."""
    if risks:
        yield "!", f"risky, since they act outside the sandbox later: {len(risks):,}"
        for delta in deltas:
            if delta.path in risks:
                yield "!", f"  {delta.kind} {label(delta, places)}  ({risks[delta.path]})"
    grouped: dict[str, list[Delta]] = {group: [] for group in groups.TITLES}
    for delta in deltas:
        grouped[places.group(delta.path)].append(delta)
    for group, members in grouped.items():
        if members:
            where = f" ({text.show(places.project)})" if group == groups.PROJECT else ""
            yield "title", f"{groups.TITLES[group]}{where}: {counts(members)}"
            yield from _group(changes, group, members, places)
    if not deltas:
        yield "", "no changes"


def _group(
    changes: Changes, group: str, members: list[Delta], places: groups.Places
) -> Iterator[tuple[str, str]]:
    crowded = sum(delta.kind != REMOVED for delta in members) > _MOST_LISTED
    top = _common_folder([delta.path for delta in members if delta.kind != REMOVED])
    piles: dict[tuple[bytes, bool], list[Delta]] = {}
    for delta in members:
        # Git deletes its own files as it works. Any other deletion of the user's is spelled out.
        folder = bundle(delta.path, group, places)
        if delta.kind == REMOVED and group != groups.GIT and places.in_project(delta.path):
            folder = None
        elif folder is None and crowded and delta.kind != REMOVED:
            first = paths.relative(delta.path, top).partition(b"/")
            folder = paths.join(top, first[0]) if first[1] or delta.new.kind == FOLDER else top
        piles.setdefault(
            (folder or delta.path, folder is None and delta.kind == REMOVED), []
        ).append(delta)
    for (path, _), pile in sorted(piles.items(), key=lambda item: (not item[0][1], item[0][0])):
        if len(pile) > 1 and not (path == top and len(pile) <= _MOST_LISTED and crowded):
            yield "", f"    {short(path, places).rstrip('/')}/  {counts(pile)}"
            continue
        for delta in pile:
            held = sum(1 for _ in changes.bases.below(delta.path)) if delta.kind == REMOVED else 0
            inside = f"  (with {text.count(held, 'path')} in it)" if held else ""
            yield delta.kind, f"  {delta.kind} {label(delta, places)}{inside}"


def _common_folder(some: list[bytes]) -> bytes:
    folder = paths.parent(some[0]) if some else paths.ROOT
    while not all(paths.within(path, folder) for path in some):
        folder = paths.parent(folder)
    return folder
