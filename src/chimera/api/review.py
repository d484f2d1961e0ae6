"""Changes gathered into what a reviewer picks as one, for the terminal and for the page."""

from __future__ import annotations

import functools
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from chimera import paths
from chimera.api import apply
from chimera.workspace import groups
from chimera.workspace.apply import consent, proposal, selection
from chimera.workspace.apply.steps import Obstacle, Plan
from chimera.workspace.changes import ADDED, MODIFIED, REMOVED, Changes, Delta, in_order
from chimera.workspace.git import layout
from chimera.workspace.review import commits, outside
from chimera.workspace.review.patch import PatchWriter
from chimera.workspace.state import DIRECTORY, FILE, LINK, UNKNOWN, State, examined
from chimera.workspace.view import WorkspaceView

RENAMED, RETYPED = "R", "T"
_MAX_COMMITS = 1000
_SETTING = re.compile(rb"config(\.worktree)?|description|(hooks|info)/.+", re.DOTALL)

Bundle = Callable[[bytes, str, groups.ProjectPlaces], bytes | None]
"""From a path and its group to the directory that it is picked with, if any."""


@dataclass(slots=True)
class History:
    """What the item for a repository's commits, references and index shows in place of paths."""

    label: str
    lines: list[str]
    switches: list[str]
    internal: set[bytes]
    risks: dict[bytes, str]
    """The risky files that only a commit has."""


@dataclass(slots=True)
class Item:
    """What is picked as one: a file, the commits, a new repository, or a directory of
    dependencies."""

    group: str
    deltas: list[Delta]
    kind: str = " "
    label: str = ""
    risk: str = ""
    obstacle: str = ""
    picked: bool = False
    is_outside: bool = False
    """It lies outside the project and its repository."""
    history: History | None = None
    stays: str = ""
    """Why it stays in the workspace although it is no obstacle, if it does."""
    is_committed: bool = False
    """A commit changes it. If the commits are picked and this is not, they arrive without it."""

    @property
    def files(self) -> list[Delta]:
        """The changes that arrive as files."""
        internal = self.history.internal if self.history else ()
        return [delta for delta in self.deltas if delta.path not in internal]

    @property
    def is_bundle(self) -> bool:
        is_several = self.deltas[0].path != self.deltas[-1].path
        return self.history is not None or (self.kind != RENAMED and is_several)


def gather(
    opened: WorkspaceView, whole: proposal.Proposal, bundle: Bundle | None
) -> dict[bytes, Item]:
    """By path, and without labels. What a plain `apply` takes without asking is picked."""
    changes, places = opened.changes, whole.places
    usual = {delta.path for delta in selection.by_default(changes, places)}
    obstacles = {path: obstacle.reason for path, obstacle in whole.plan.obstacles.items()}
    obstacles.update((delta.path, "hidden, so never written") for delta in whole.plan.hidden)
    for delta in whole.plan.skipped:  # These depend on one that is in the way.
        cause = paths.enclosing(delta.path, obstacles)
        obstacles.update({delta.path: obstacles[cause]} if cause else {})
    parents = {paths.parent(delta.path) for delta in changes.deltas}
    replaced = {delta.path for delta in changes.deltas if delta.kind == REMOVED}
    works = commits.listed(opened, places)
    internal = {path: work.directory for work in works for path in work.guest.deltas}
    is_reviewable = functools.cache(layout.is_git_directory)
    items: dict[bytes, Item] = {}
    for delta in changes.deltas:
        path, group = delta.path, places.group(delta.path)
        key = places.repository(path)
        if path in internal:
            key = internal[path]
        elif key and key not in replaced and _is_setting(key, path) and is_reviewable(key):
            key = path
        if key is None and delta.kind == ADDED and path in parents and path not in replaced:
            continue  # A new directory comes with whatever is picked inside it.
        risk = whole.risks.get(path)
        if key is None and path not in obstacles:
            if risk in outside.GENERAL:
                key = places.bulky_root(path)
            elif bundle and not risk and not (path in replaced and places.in_project(path)):
                key = bundle(path, group, places)
        items.setdefault(key or path, Item(group, [])).deltas.append(_hashed(changes, delta))
    _join_renames(changes, items, {*whole.risks, *obstacles})
    changed = {delta.path for delta in changes.deltas}
    waiting = {delta.path for delta in whole.waiting}
    skipped = {delta.path for delta in whole.plan.skipped}
    committed = commits.holding(works, changed)
    for work in works:
        unlisted = commits.holding([work], whole.risks.keys() - changed)
        items[work.directory].history = History(
            work.label(),
            list(work.lines(_MAX_COMMITS)),
            work.switches(),
            set(work.guest.deltas),
            {path: whole.risks[path] for path in sorted(unlisted)},
        )
    for item in items.values():
        inner = [delta.path for delta in item.deltas]
        if not item.is_bundle and item.kind != RENAMED:
            item.kind = item.deltas[0].kind if len(inner) == 1 else RETYPED
        item.risk = next((whole.risks[path] for path in inner if path in whole.risks), "")
        if item.history and not item.risk:
            item.risk = next(iter(item.history.risks.values()), "")
        if not item.is_bundle and inner[-1] in whole.plan.ignored:
            item.stays = "git ignores this and the host has changed it too, so the host's stays"
        elif not item.history and inner[-1] in waiting:
            item.stays = "the guest's branch is not checked out, so this arrives only in a commit"
        item.is_committed = not committed.isdisjoint(inner)
        item.obstacle = next((obstacles[path] for path in inner if path in obstacles), "")
        item.is_outside = not usual.issuperset(inner)
        item.picked = not (item.risk or item.obstacle or item.is_outside)
        if item.history and not item.obstacle and not skipped.isdisjoint(item.history.internal):
            item.picked = False  # They would arrive without the file, which nobody has rejected.
            item.history.lines.insert(0, "a file that these commits change is in conflict")
    return items


def in_the_way(plan: Plan, deltas: list[Delta]) -> dict[bytes, Obstacle]:
    """The obstacles at these changes, and at the new directories or the repository that they lie
    in."""
    own = {delta.path for delta in deltas}
    return {path: plan.obstacles[path] for path in own | paths.above(own) if path in plan.obstacles}


def _is_setting(repository: bytes, path: bytes) -> bool:
    """Each of these means something by itself, unlike the files of a new work tree or submodule."""
    return bool(_SETTING.fullmatch(paths.relative(path, repository)))


def _join_renames(changes: Changes, items: dict[bytes, Item], apart: set[bytes]) -> None:
    """A renamed file is one item, so that nobody takes its deletion alone by mistake."""
    lone = [
        item.deltas[0]
        for key, item in items.items()
        if len(item.deltas) == 1 and item.deltas[0].path == key and key not in apart
    ]
    ends = [d for d in lone if (d.base if d.kind == REMOVED else d.new).kind == FILE]
    if not any(delta.kind == REMOVED for delta in ends):
        return
    for old, new in PatchWriter(changes).pairs(d for d in ends if d.kind != MODIFIED):
        if old and new:
            items[new.path].deltas[:0] = items.pop(old.path).deltas
            items[new.path].kind = RENAMED


def warning(delta: Delta) -> str:
    """What a patch would not say."""
    base, new = delta.base, delta.new
    if delta.kind == REMOVED:
        return ""
    if delta.kind == ADDED:
        return "link" if new.kind == LINK else f"{new.kind}, mode {new.mode:o}"
    if base.kind == UNKNOWN:
        return "compared with what the host has now"
    if base.kind != new.kind:
        return f"{base.kind} -> {new.kind}"
    return f"mode {base.mode:o} -> {new.mode:o}" * (base.mode != new.mode)


class Picks:
    """What was picked from `seen`, at an earlier opening. It is applied only as it was then.

    Picking a risky change is the yes for it. A conflict that was picked goes the workspace's way,
    if the host still has the version that was seen.
    """

    def __init__(self, picked: list[Delta], seen: proposal.Proposal) -> None:
        self._picked, self._seen = picked, seen
        self.request = apply.ApplyRequest(self._propose)

    def _propose(self, opened: WorkspaceView) -> proposal.Proposal:
        changes, places, picked = opened.changes, self._seen.places, self._picked
        wanted = {delta.path for delta in picked}
        now = [delta for delta in changes.deltas if delta.path in wanted]
        read = {delta.path for delta in picked if delta.new.digest}
        versions = {_version(_hashed(changes, d) if d.path in read else d) for d in now}
        stale = {version[0] for version in versions ^ {*map(_version, picked)}}
        if changed := sorted(wanted & stale):
            _refuse(dict.fromkeys(changed, "changed in the sandbox"))
        for repository in layout.find(changes, places):
            internal = {delta.path for delta in repository.internals}
            if internal & wanted and internal - wanted:
                _refuse({repository.directory: "changed in the sandbox"})
        chosen = selection.completed(changes, places, in_order(now))
        shown = consent.versions(in_the_way(self._seen.plan, picked))
        return proposal.propose_these(opened, places, chosen, force=shown)

    def refuse_obstacles(self, proposal: proposal.Proposal) -> NoReturn:
        _refuse(
            {
                path: f"conflict: {obstacle.reason}" if obstacle.is_conflict else obstacle.reason
                for path, obstacle in proposal.plan.obstacles.items()
            }
        )

    def confirm_risks(self, proposal: proposal.Proposal) -> None:
        if fresh := {p: risk for p, risk in proposal.risks.items() if p not in self._seen.risks}:
            _refuse(fresh)


def _is_closed(new: State) -> bool:
    """Such a file is opened up for each reading, which moves its ctime."""
    return new.kind == FILE and not new.mode & stat.S_IRUSR


def _hashed(changes: Changes, delta: Delta) -> Delta:
    """While its sandbox runs, a closed file can be neither hashed nor shown."""
    if not _is_closed(delta.new):
        return delta
    return delta._replace(new=examined(changes.tree, delta.path, delta.new))


def _version(delta: Delta) -> tuple[object, ...]:
    """No guest can set a ctime. A directory's times follow what it holds, which counts by
    itself."""
    new = delta.new
    proof = new.digest if _is_closed(new) else new.ctime
    content = () if new.kind == DIRECTORY else (new.size, new.mtime, new.inode, proof)
    return delta.path, delta.kind, new.kind, new.mode, *content


def _refuse(found: dict[bytes, str]) -> NoReturn:
    what = "nothing was applied, since this is not as it was reviewed"
    raise proposal.refusal(what, found, "review it again")
