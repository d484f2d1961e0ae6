"""Gathers changes into what a reviewer picks as one, and proposes to apply what was picked."""

import functools
import re
import stat
from collections.abc import Container
from dataclasses import dataclass
from typing import NoReturn

from chimera import paths
from chimera.workspace.apply import consent, execution, proposal, selection
from chimera.workspace.apply.steps import Obstacle, Plan
from chimera.workspace.changes import ADDED, MODIFIED, REMOVED, Changes, Delta, in_order
from chimera.workspace.git import layout
from chimera.workspace.review import commits, outside, summary
from chimera.workspace.review.patch import PatchWriter
from chimera.workspace.state import DIRECTORY, FILE, State, examined
from chimera.workspace.view import WorkspaceView

RENAMED, RETYPED = "R", "T"
_MAX_COMMITS = 1000
_SETTING = re.compile(rb"config(\.worktree)?|description|(hooks|info)/.+", re.DOTALL)


@dataclass(slots=True)
class CommitSummary:
    """A repository's new commits, references and index, in lines that are safe to print."""

    label: str
    lines: list[str]
    """The commits under their branches, oldest first."""
    switches: list[str]
    """A sentence for each work tree that an apply would put on another branch."""
    risks: dict[str, str]
    """The names of the risky files that only a commit has, each with its reason."""


@dataclass(slots=True)
class Pickable:
    """The changes that are picked as one. `ReviewItem` explains the fields, and presents them."""

    group: str
    deltas: list[Delta]
    kind: str = ""
    """Empty for a bundle."""
    risk: str = ""
    obstacle: str = ""
    stays: str = ""
    is_default: bool = False
    is_outside: bool = False
    is_committed: bool = False
    commits: CommitSummary | None = None
    internal: Container[bytes] = ()
    """The paths that arrive as commits, and not as files."""

    @property
    def is_bundle(self) -> bool:
        is_several = self.deltas[0].path != self.deltas[-1].path
        return self.commits is not None or (self.kind != RENAMED and is_several)


def gather(view: WorkspaceView, whole: proposal.Proposal, *, bundle: bool) -> dict[bytes, Pickable]:
    """By path. With `bundle`, a directory of dependencies or scratch files is one item."""
    changes, places = view.changes, whole.places
    usual = {delta.path for delta in selection.by_default(changes, places)}
    obstacles = {path: obstacle.reason for path, obstacle in whole.plan.obstacles.items()}
    obstacles.update((delta.path, "hidden, so never written") for delta in whole.plan.hidden)
    for delta in whole.plan.skipped:  # These depend on one that is in the way.
        cause = paths.enclosing(delta.path, obstacles)
        if cause:
            obstacles[delta.path] = obstacles[cause]
    parents = {paths.parent(delta.path) for delta in changes.deltas}
    replaced = {delta.path for delta in changes.deltas if delta.kind == REMOVED}
    activities = commits.listed(view, places)
    internal = {
        path: activity.directory for activity in activities for path in activity.guest.deltas
    }
    is_reviewable = functools.cache(layout.is_git_directory)
    items: dict[bytes, Pickable] = {}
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
                key = summary.bundle(path, group, places)
        items.setdefault(key or path, Pickable(group, [])).deltas.append(_hashed(changes, delta))
    _join_renames(changes, items, {*whole.risks, *obstacles})
    changed = {delta.path for delta in changes.deltas}
    waiting = {delta.path for delta in whole.waiting}
    skipped = {delta.path for delta in whole.plan.skipped}
    committed = commits.holding(activities, changed)
    for activity in activities:
        unlisted = commits.holding([activity], whole.risks.keys() - changed)
        item = items[activity.directory]
        item.internal = set(activity.guest.deltas)
        item.commits = CommitSummary(
            activity.label(),
            list(activity.lines(_MAX_COMMITS)),
            activity.switches(),
            {places.short(path): whole.risks[path] for path in sorted(unlisted)},
        )
    for item in items.values():
        inner = [delta.path for delta in item.deltas]
        if not item.is_bundle and item.kind != RENAMED:
            item.kind = item.deltas[0].kind if len(inner) == 1 else RETYPED
        item.risk = next((whole.risks[path] for path in inner if path in whole.risks), "")
        if item.commits and not item.risk:
            item.risk = next(iter(item.commits.risks.values()), "")
        if not item.is_bundle and inner[-1] in whole.plan.ignored:
            item.stays = "git ignores this and the host has changed it too, so the host's stays"
        elif not item.commits and inner[-1] in waiting:
            item.stays = "the guest's branch is not checked out, so this arrives only in a commit"
        item.is_committed = not committed.isdisjoint(inner)
        item.obstacle = next((obstacles[path] for path in inner if path in obstacles), "")
        item.is_outside = not usual.issuperset(inner)
        item.is_default = not (item.risk or item.obstacle or item.is_outside)
        if item.commits and not item.obstacle and any(path in item.internal for path in skipped):
            item.is_default = False  # They would arrive without a file that nobody has rejected.
            item.commits.lines.insert(0, "a file that these commits change is in conflict")
    return items


def in_the_way(plan: Plan, deltas: list[Delta]) -> dict[bytes, Obstacle]:
    """The obstacles at these changes, and at the new directories or repository above them."""
    own = {delta.path for delta in deltas}
    return {path: plan.obstacles[path] for path in own | paths.above(own) if path in plan.obstacles}


def _is_setting(repository: bytes, path: bytes) -> bool:
    """Each of these means something by itself, unlike the files of a new work tree or submodule."""
    return bool(_SETTING.fullmatch(paths.relative(path, repository)))


def _join_renames(changes: Changes, items: dict[bytes, Pickable], apart: set[bytes]) -> None:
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


def propose(view: WorkspaceView, picked: list[Delta], seen: proposal.Proposal) -> proposal.Proposal:
    """For what was picked from `seen`, at an earlier opening. Refuses what has changed since."""
    changes, places = view.changes, seen.places
    wanted = {delta.path for delta in picked}
    now = [delta for delta in changes.deltas if delta.path in wanted]
    read = {delta.path for delta in picked if delta.new.digest}
    versions = {_version(_hashed(changes, d) if d.path in read else d) for d in now}
    stale = {version[0] for version in versions ^ {*map(_version, picked)}}
    if changed := sorted(wanted & stale):
        refuse(dict.fromkeys(changed, "changed in the sandbox"))
    for repository in layout.find(changes, places):
        internal = {delta.path for delta in repository.internals}
        if internal & wanted and internal - wanted:
            refuse({repository.directory: "changed in the sandbox"})
    chosen = selection.completed(changes, places, in_order(now))
    shown = consent.versions(in_the_way(seen.plan, picked))
    return proposal.propose_these(view, places, chosen, force=shown)


def _is_closed(new: State) -> bool:
    """Such a file is opened up for each reading, which moves its ctime."""
    return new.kind == FILE and not new.mode & stat.S_IRUSR


def _hashed(changes: Changes, delta: Delta) -> Delta:
    """While its sandbox runs, a closed file can be neither hashed nor shown."""
    if not _is_closed(delta.new):
        return delta
    return delta._replace(new=examined(changes.tree, delta.path, delta.new))


def _version(delta: Delta) -> tuple[object, ...]:
    """No guest can set a ctime. A directory's times follow its entries, which count apart."""
    new = delta.new
    proof = new.digest if _is_closed(new) else new.ctime
    content = () if new.kind == DIRECTORY else (new.size, new.mtime, new.inode, proof)
    return delta.path, delta.kind, new.kind, new.mode, *content


def refuse(found: dict[bytes, str]) -> NoReturn:
    what = "nothing was applied, since this is not as it was reviewed"
    raise execution.refusal(what, found, "review it again")
