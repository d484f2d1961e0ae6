"""`chimera workspace review`: what there is to pick from, and applying the picks."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from chimera import paths, text
from chimera.cli import apply, console, screen, summary
from chimera.cli.parser import Handler, Parser
from chimera.errors import UsageError
from chimera.workspace.apply import commands, selection
from chimera.workspace.changes import REMOVED, Delta, in_order
from chimera.workspace.opened import Opened
from chimera.workspace.review import groups
from chimera.workspace.review.patch import Patch
from chimera.workspace.state import FOLDER
from chimera.workspace.store import Store

_MOST_SHOWN = 20_000


@dataclass
class Item:
    """What is picked as one: a file, a whole repository, or a folder of dependencies."""

    group: str
    deltas: list[Delta]
    label: str = ""
    risk: str = ""
    obstacle: str = ""
    picked: bool = False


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
            if not pick(
                f"workspace {stored.id}", items, lambda item: _details(opened, whole, item)
            ):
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
        if key is None and delta.kind == "A" and path in parents and path not in replaced:
            continue  # A new folder comes with whatever is picked inside it.
        if key is None and path not in whole.risks and path not in obstacles:
            own_deletion = path in replaced and places.in_project(path)
            key = None if own_deletion else summary.bundle(path, group, places)
        items.setdefault(key or path, Item(group, [])).deltas.append(delta)
    for key, item in items.items():
        inner = [delta.path for delta in item.deltas]
        if set(inner) == {key}:
            item.label = (
                f"{''.join(d.kind for d in item.deltas):2}{summary.label(item.deltas[-1], places)}"
            )
        else:
            item.label = f"  {summary.short(key, places)}/  {summary.counts(item.deltas)}"
        item.risk = next((whole.risks[path] for path in inner if path in whole.risks), "")
        item.obstacle = next((obstacles[path] for path in inner if path in obstacles), "")
        item.picked = not item.risk and not item.obstacle and inner[-1] in usual
    order = list(groups.TITLES)
    return sorted(items.values(), key=lambda item: (not item.risk, order.index(item.group)))


def _details(opened: Opened, whole: commands.Proposal, item: Item) -> list[tuple[str, str]]:
    lines = list(itertools.islice(_describe(opened, whole, item), _MOST_SHOWN + 1))
    if len(lines) > _MOST_SHOWN:
        lines[-1] = ("!", "there is more; `chimera workspace diff --patch` shows all of it")
    return lines


def _describe(opened: Opened, whole: commands.Proposal, item: Item) -> Iterator[tuple[str, str]]:
    if item.obstacle:
        yield "D", f"cannot be applied: {item.obstacle}"
    single = len({delta.path for delta in item.deltas}) == 1
    risky = [delta for delta in item.deltas if delta.path in whole.risks]
    for delta in risky:
        yield "!", f"risky: {text.show(delta.path)}: {whole.risks[delta.path]}"
    patch, project = Patch(opened.changes), opened.stored.manifest.project
    for pair in patch.pairs(item.deltas if single else risky):
        start = project if paths.within(item.deltas[0].path, project) else None
        style = ""
        for line in patch.render(pair, start, binary=False):
            style = screen.patch_style(line, style)
            yield style, screen.printable(line)
    for delta in item.deltas:
        if not single or delta.path in patch.passed_over:
            shown = delta.base if delta.kind == REMOVED else delta.new
            about = (
                f"  ({shown.kind}, mode {shown.mode:04o})"
                if single
                else "/" * (shown.kind == FOLDER)
            )
            yield delta.kind, f"{delta.kind} {text.show(delta.path)}{about}"
