"""`chimera workspace review`: what there is to pick from, and applying the picks."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from chimera import paths
from chimera.cli import apply, console, screen, summary
from chimera.cli.parser import Handler, Parser
from chimera.errors import UsageError
from chimera.workspace.apply import commands, selection
from chimera.workspace.changes import ADDED, MODIFIED, REMOVED, Changes, Delta, in_order
from chimera.workspace.opened import Opened
from chimera.workspace.review import groups
from chimera.workspace.review.patch import Patch
from chimera.workspace.state import FILE, LINK, UNKNOWN
from chimera.workspace.store import Store

_MOST_SHOWN = 20_000
_RENAMED, _RETYPED = "R", "T"


@dataclass
class Item:
    """What is picked as one: a file, a whole repository, or a folder of dependencies."""

    group: str
    deltas: list[Delta]
    kind: str = " "
    label: str = ""
    risk: str = ""
    obstacle: str = ""
    picked: bool = False

    @property
    def is_bundle(self) -> bool:
        return self.kind != _RENAMED and self.deltas[0].path != self.deltas[-1].path


def review(parser: Parser) -> Handler:
    parser.workspace()
    return _run


def _run(given: argparse.Namespace) -> int:
    with Store().open(given.id) as stored:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise UsageError("review needs a terminal; elsewhere use `diff` and `apply ID PATH...`")
        from chimera.cli.picker import pick

        with commands.applying(stored, console.PROGRESS, console.say) as opened:
            whole = commands.propose(opened, everything=True)
            items = _items(opened, whole)
            if not items:
                console.say("no changes")
                return 0
            title = f"workspace {stored.id}"
            title += " (suspect: the machine went down)" * stored.manifest.suspect
            if not pick(title, items, lambda item: _details(opened, whole, item)):
                console.say("nothing was applied")
                return 0
            picked = in_order(delta for item in items if item.picked for delta in item.deltas)
            chosen = selection.completed(opened.changes, picked)
            proposal = commands.propose_these(opened, chosen, False, lambda _: True)
            apply.check(proposal, skip_conflicts=False)
            commands.carry_out(opened, proposal)
            apply.report(opened, proposal, dry_run=False, by_default=False)
    return 0


def _items(opened: Opened, whole: commands.Proposal) -> list[Item]:
    changes, places = opened.changes, commands.places_of(opened)
    usual = {delta.path for delta in selection.by_default(changes, places)}
    obstacles = {path: obstacle.reason for path, obstacle in whole.plan.obstacles.items()}
    obstacles.update((delta.path, "hidden, so never written") for delta in whole.plan.hidden)
    for delta in whole.plan.skipped:  # These depend on one that is in the way.
        cause = paths.enclosing(delta.path, obstacles)
        obstacles.update({delta.path: obstacles[cause]} if cause else {})
    parents = {paths.parent(delta.path) for delta in changes.deltas}
    replaced = {delta.path for delta in changes.deltas if delta.kind == REMOVED}
    items: dict[bytes, Item] = {}
    for delta in changes.deltas:
        path, group = delta.path, places.group(delta.path)
        key = groups.repository(path)
        if key is None and delta.kind == ADDED and path in parents and path not in replaced:
            continue  # A new folder comes with whatever is picked inside it.
        if key is None and path not in whole.risks and path not in obstacles:
            own_deletion = path in replaced and places.in_project(path)
            key = None if own_deletion else summary.bundle(path, group, places)
        items.setdefault(key or path, Item(group, [])).deltas.append(delta)
    _join_renames(changes, items, {*whole.risks, *obstacles})
    for key, item in items.items():
        inner = [delta.path for delta in item.deltas]
        if item.is_bundle:
            item.label = f"{summary.short(key, places)}/  {summary.counts(item.deltas)}"
        elif item.kind == _RENAMED:
            item.label = " -> ".join(summary.label(delta, places) for delta in item.deltas)
        else:
            item.kind = item.deltas[0].kind if len(inner) == 1 else _RETYPED
            item.label = summary.label(item.deltas[-1], places)
        item.risk = next((whole.risks[path] for path in inner if path in whole.risks), "")
        item.obstacle = next((obstacles[path] for path in inner if path in obstacles), "")
        item.picked = not item.risk and not item.obstacle and usual.issuperset(inner)
    order = list(groups.TITLES)
    return sorted(items.values(), key=lambda item: (not item.risk, order.index(item.group)))


def _join_renames(changes: Changes, items: dict[bytes, Item], apart: set[bytes]) -> None:
    """A renamed file is one item, so that nobody takes its deletion alone by mistake."""
    lone = [
        item.deltas[0]
        for key, item in items.items()
        if len(item.deltas) == 1 and item.deltas[0].path == key and key not in apart
    ]
    ends = [d for d in lone if (d.base if d.kind == REMOVED else d.new).kind == FILE]
    for old, new in Patch(changes).pairs(d for d in ends if d.kind != MODIFIED):
        if old and new:
            items[new.path].deltas[:0] = items.pop(old.path).deltas
            items[new.path].kind = _RENAMED


def _details(opened: Opened, whole: commands.Proposal, item: Item) -> list[tuple[str, str]]:
    lines = list(itertools.islice(_describe(opened, whole, item), _MOST_SHOWN + 1))
    if len(lines) > _MOST_SHOWN:
        lines[-1] = ("!", "there is more; `chimera workspace diff --patch` shows all of it")
    return lines


def _describe(opened: Opened, whole: commands.Proposal, item: Item) -> Iterator[tuple[str, str]]:
    places = commands.places_of(opened)
    if item.obstacle:
        yield "D", f"cannot be applied: {item.obstacle}"
    risky = [delta for delta in item.deltas if delta.path in whole.risks]
    for delta in risky:
        where = f"{summary.label(delta, places)}: " * item.is_bundle
        yield "!", f"risky: {where}{whole.risks[delta.path]}"
    if item.deltas[0].path in whole.plan.merged:
        yield "M", "the host has edited this too, and the two will be merged"
    if item.is_bundle:
        yield from _patch(opened, risky)
    for delta in item.deltas:
        yield delta.kind if item.is_bundle else "title", _heading(delta, places)
    if not (item.is_bundle and item.group == groups.GIT):
        yield from _patch(opened, item.deltas)


def _heading(delta: Delta, places: groups.Places) -> str:
    """With what a patch would not say."""
    base, new = delta.base, delta.new
    heading = f"{delta.kind} {summary.label(delta, places)}"
    if delta.kind == REMOVED:
        return heading
    if delta.kind == ADDED:
        return heading + ("  (link)" if new.kind == LINK else f"  ({new.kind}, mode {new.mode:o})")
    if base.kind == UNKNOWN:
        return f"{heading}  (compared with what the host has now)"
    if base.kind != new.kind:
        return f"{heading}  ({base.kind} -> {new.kind})"
    return heading + f"  (mode {base.mode:o} -> {new.mode:o})" * (base.mode != new.mode)


def _patch(opened: Opened, deltas: list[Delta]) -> Iterator[tuple[str, str]]:
    """The hunks. Git's headers would fill half of a small screen."""
    patch, places = Patch(opened.changes), commands.places_of(opened)
    pairs = patch.pairs(deltas)
    for pair in pairs:
        path = next(version.path for version in reversed(pair) if version)
        if len(pairs) > 1 or path != deltas[-1].path:
            yield "title", summary.short(path, places)
        style = ""
        for line in patch.render(pair, None, binary=False):
            style = screen.patch_style(line, style)
            if style != "title":
                yield style, screen.printable(line)
            elif line.startswith(b"Binary files "):
                yield "", "binary content"
