"""Changes in few words: the line that ends a run, and `diff --stat`."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from chimera import paths, text
from chimera.errors import ChimeraError
from chimera.linux import host
from chimera.workspace import groups
from chimera.workspace.changes import ADDED, MODIFIED, REMOVED, Changes, Delta
from chimera.workspace.progress import SILENT
from chimera.workspace.review.outside import GENERAL
from chimera.workspace.state import DIRECTORY
from chimera.workspace.store import Store
from chimera.workspace.view import WorkspaceView

if TYPE_CHECKING:
    from chimera.workspace.review.commits import GitActivity

_WORDS = {ADDED: "added", MODIFIED: "modified", REMOVED: "deleted"}
# More additions and modifications than this in a group are shown by directory.
_MAX_LISTED = 40


def counts(deltas: Iterable[Delta]) -> str:
    kinds = Counter(delta.kind for delta in deltas)
    return ", ".join(f"{kinds[kind]:,} {word}" for kind, word in _WORDS.items() if kinds[kind])


def one_line(deltas: list[Delta], project: bytes, workspace_id: str | None = None) -> str:
    places = groups.places_around(project, host.home())
    own, outside = _split(deltas, places)
    in_git: list[str] = []
    if workspace_id and any(places.repository(delta.path) for delta in own):
        with suppress(ChimeraError, OSError):  # The run has ended well, whatever this finds.
            own, in_git = _by_reflog(workspace_id, own, places)
    words = "; ".join(filter(None, [counts(own) + _deleted(own, groups.PROJECT, places), *in_git]))
    if not outside:
        return words
    rest = counts(outside) + _deleted(outside, groups.ELSEWHERE, places)
    return f"{words or 'no changes in the project'}; outside the project: {rest}"


def _by_reflog(
    workspace_id: str, deltas: list[Delta], places: groups.ProjectPlaces
) -> tuple[list[Delta], list[str]]:
    """The changes that are files, and the others in words."""
    from chimera.workspace.review import commits

    with (
        Store().open(workspace_id) as workspace,
        WorkspaceView(workspace, SILENT, live=True) as view,
    ):
        # Walking the tree again would double the wait.
        changes = Changes(view.tree, view.host, view.bases, view.hidden, known=deltas)
        activities = commits.find(changes, places, workspace.manifest.since)
        words = []
        for activity in activities:
            words += [activity.label_by_reflog(), *activity.switches()]
    return _files(deltas, activities), words


def _files(deltas: list[Delta], activities: Sequence[GitActivity]) -> list[Delta]:
    internal = {path for activity in activities for path in activity.guest.deltas}
    return [delta for delta in deltas if delta.path not in internal]


def _split(deltas: list[Delta], places: groups.ProjectPlaces) -> tuple[list[Delta], list[Delta]]:
    own: list[Delta] = []
    outside: list[Delta] = []
    for delta in deltas:
        (own if places.is_own(delta.path) else outside).append(delta)
    return own, outside


def _deleted(deltas: list[Delta], group: str, places: groups.ProjectPlaces) -> str:
    found = [
        label(d, places)
        for d in deltas
        if d.kind == REMOVED and (places.group(d.path) == group or d.path.endswith(b"/.git"))
    ]
    return f" ({text.some(found, 3)})" if found else ""


def outline(deltas: list[Delta], places: groups.ProjectPlaces) -> list[str]:
    """Names that cover all these changes: deletions first, and caches and scratch files last."""
    order = list(groups.TITLES)
    new = {delta.path for delta in deltas if delta.kind == ADDED and delta.new.kind == DIRECTORY}
    bundles: dict[bytes, list[Delta]] = {}
    for delta in deltas:
        group = places.group(delta.path)
        top = None if delta.kind == REMOVED else bundle(delta.path, group, places)
        if top is None:
            top = delta.path
            while paths.parent(top) in new:
                top = paths.parent(top)
        bundles.setdefault(top, []).append(delta)
    parents = {paths.parent(delta.path) for delta in deltas} & new
    named = []
    for top, bundled in bundles.items():
        # A new directory is named by the deepest path that stands for all that it holds.
        ends = [delta for delta in bundled if delta.path not in parents]
        if not ends:
            continue
        if len(ends) == 1:
            name = label(ends[0], places)
        else:
            common = _common_directory([delta.path for delta in ends])
            name = places.short(common if paths.within(common, top) else top).rstrip("/") + "/"
        named.append((bundled[0].kind != REMOVED, order.index(places.group(ends[0].path)), name))
    return list(dict.fromkeys(name for *_, name in sorted(named)))


def is_directory(delta: Delta) -> bool:
    return (delta.base if delta.kind == REMOVED else delta.new).kind == DIRECTORY


def label(delta: Delta, places: groups.ProjectPlaces) -> str:
    name = places.short(delta.path).rstrip("/")
    return f"{name}/" if is_directory(delta) else name


def bundle(path: bytes, group: str, places: groups.ProjectPlaces) -> bytes | None:
    """The directory under which a change in a bulky group is counted."""
    if group == groups.GIT:
        return places.repository(path)
    if group == groups.DEPENDENCIES:
        return places.bulky_root(path)
    return places.scratch_root(path) if group == groups.SCRATCH else None


def stat(
    changes: Changes,
    deltas: list[Delta],
    places: groups.ProjectPlaces,
    risks: dict[bytes, str],
    activities: Sequence[GitActivity] = (),
) -> Iterator[tuple[str, str]]:
    """Lines, each with the kind of change or the style that colours it."""
    own, outside = _split(deltas, places)
    yield from _section(changes, own, places, risks, activities)
    if outside:
        yield "title", f"outside the project, and left by a plain apply: {counts(outside)}"
        for style, line in _section(changes, outside, places, risks, activities):
            yield style, f"  {line}"
    if not deltas:
        yield "", "no changes"


def _section(
    changes: Changes,
    deltas: list[Delta],
    places: groups.ProjectPlaces,
    risks: dict[bytes, str],
    activities: Sequence[GitActivity],
) -> Iterator[tuple[str, str]]:
    risky = [delta for delta in deltas if delta.path in risks]
    named = [delta for delta in risky if risks[delta.path] not in GENERAL]
    if risky:
        yield "!", f"risky, so apply asks about them: {len(risky):,}"
    for delta in named:
        yield "!", f"  {delta.kind} {label(delta, places)}  ({risks[delta.path]})"
    if general := [delta for delta in risky if risks[delta.path] in GENERAL]:
        where = text.some(outline(general, places))
        yield "!", f"  {text.count(len(general), 'file')} that could be run or loaded: {where}"
    grouped: dict[str, list[Delta]] = {group: [] for group in groups.TITLES}
    for delta in _files(deltas, activities):
        grouped[places.group(delta.path)].append(delta)
    for group, members in grouped.items():
        if members:
            where = f" ({text.show(places.project)})" if group == groups.PROJECT else ""
            title = "git's files" if group == groups.GIT else groups.TITLES[group]
            yield "title", f"{title}{where}: {counts(members)}"
            yield from _group(changes, group, members, places)
        for activity in activities if group == groups.PROJECT else ():
            if any(delta.path in activity.guest.deltas for delta in deltas):
                yield "title", f"git: {activity.label()}"
                yield from (("", f"  {line}") for line in activity.lines(_MAX_LISTED))
                yield from (("M", f"  {line}") for line in activity.switches())


def _group(
    changes: Changes, group: str, members: list[Delta], places: groups.ProjectPlaces
) -> Iterator[tuple[str, str]]:
    crowded = sum(delta.kind != REMOVED for delta in members) > _MAX_LISTED
    top = _common_directory([delta.path for delta in members if delta.kind != REMOVED])
    bundles: dict[tuple[bytes, bool], list[Delta]] = {}
    is_known = functools.cache(lambda directory: not crowded and os.path.isdir(directory))
    for delta in members:
        # Git deletes its own files as it works. Any other deletion of the user's is listed.
        directory = bundle(delta.path, group, places)
        if delta.kind == REMOVED and group != groups.GIT and places.in_project(delta.path):
            directory = None
        elif directory and group == groups.GIT and is_known(directory):
            directory = None  # settings and hooks
        elif directory is None and crowded and delta.kind != REMOVED:
            first, slash, _ = paths.relative(delta.path, top).partition(b"/")
            directory = paths.join(top, first) if slash or delta.new.kind == DIRECTORY else top
        is_deletion = directory is None and delta.kind == REMOVED
        bundles.setdefault((directory or delta.path, is_deletion), []).append(delta)
    for (path, _), bundled in sorted(
        bundles.items(), key=lambda item: (not item[0][1], item[0][0])
    ):
        if len(bundled) > 1 and not (path == top and len(bundled) <= _MAX_LISTED and crowded):
            yield "", f"    {places.short(path).rstrip('/')}/  {counts(bundled)}"
            continue
        for delta in bundled:
            held = sum(1 for _ in changes.bases.below(delta.path)) if delta.kind == REMOVED else 0
            inside = f"  (with {text.count(held, 'path')} in it)" if held else ""
            yield delta.kind, f"  {delta.kind} {label(delta, places)}{inside}"


def _common_directory(some: list[bytes]) -> bytes:
    return os.path.commonpath([paths.parent(some[0]), *some]) if some else paths.ROOT
