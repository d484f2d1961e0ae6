"""`chimera workspace review`: what there is to pick from, and applying the picks."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator

from chimera.api.review import RENAMED, Item, Picks, gather, warning
from chimera.cli.commands import apply
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console, pager
from chimera.errors import UsageError
from chimera.workspace import groups
from chimera.workspace.apply import apply_lock, proposal
from chimera.workspace.changes import Delta
from chimera.workspace.manifest import SERVE
from chimera.workspace.review import summary
from chimera.workspace.review.patch import PatchWriter
from chimera.workspace.store import Store
from chimera.workspace.view import WorkspaceView

__all__ = ["Item", "review"]

_MAX_SHOWN = 20_000


def review(parser: Parser) -> Handler:
    about = "an id, a unique prefix of one, or a name; --web needs none"
    parser.add_argument("id", metavar="ID", nargs="?", help=about)
    parser.switch("--web", "review in a browser")
    parser.add_argument("--port", metavar="N", help="the port for --web (default: a free one)")
    return _run


def _run(given: argparse.Namespace) -> int:
    if given.web:
        from chimera.cli.commands import gateway

        return gateway.review(given.id, given.port)
    if given.port is not None:
        raise UsageError("--port is for the web page; add --web")
    if given.id is None:
        raise UsageError("the ID is missing; `chimera workspace list` shows them")
    with Store().open(given.id) as stored:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise UsageError(
                "review needs a terminal; elsewhere use `diff` and `apply ID PATH...`, or add --web"
            )
        from chimera.cli.terminal.picker import pick

        # A sandbox that stays is only looked at until something is to be applied.
        is_live = not stored.try_lock() and stored.manifest.command == SERVE
        with proposal.applying(stored, console.PROGRESS, console.say, dry_run=is_live) as opened:
            whole = proposal.propose(opened, everything=True)
            items = _items(opened, whole)
            if not items:
                console.say("no changes")
                return 0
            title = f"workspace {stored.id}"
            title += " (suspect: the machine went down)" * stored.manifest.suspect
            with apply_lock.released():
                is_accepted = pick(title, items, lambda item: _details(opened, whole, item))
            if not is_accepted:
                console.say("nothing was applied")
                return 0
        picked = [delta for item in items if item.picked for delta in item.deltas]
        picks = Picks(picked, whole)
        apply.report(stored.id, *apply.run(stored, picks.request, picks), dry_run=False)
    return 0


def _items(opened: WorkspaceView, whole: proposal.Proposal) -> list[Item]:
    places, items = whole.places, gather(opened, whole, summary.bundle)
    for key, item in items.items():
        if item.history:
            item.label = "; ".join([f"git: {item.history.label}", *item.history.switches])
        elif item.is_bundle:
            item.label = f"{places.short(key)}/  {summary.counts(item.deltas)}"
        elif item.kind == RENAMED:
            item.label = " -> ".join(summary.label(delta, places) for delta in item.deltas)
        else:
            item.label = summary.label(item.deltas[-1], places)
    order = list(groups.TITLES)
    return sorted(
        items.values(), key=lambda item: (item.is_outside, not item.risk, order.index(item.group))
    )


def _details(opened: WorkspaceView, whole: proposal.Proposal, item: Item) -> list[tuple[str, str]]:
    lines = list(itertools.islice(_describe(opened, whole, item), _MAX_SHOWN + 1))
    if len(lines) > _MAX_SHOWN:
        lines[-1] = ("!", "there is more; `chimera workspace diff --patch` shows all of it")
    return lines


def _describe(
    opened: WorkspaceView, whole: proposal.Proposal, item: Item
) -> Iterator[tuple[str, str]]:
    places = whole.places
    if item.obstacle:
        yield "D", f"cannot be applied: {item.obstacle}"
    risky = [delta for delta in item.deltas if delta.path in whole.risks]
    for delta in risky:
        where = f"{summary.label(delta, places)}: " * item.is_bundle
        yield "!", f"risky: {where}{whole.risks[delta.path]}"
    if item.deltas[0].path in whole.plan.merged:
        yield "M", "the host has edited this too, and the two will be merged"
    if item.stays:
        yield "M", item.stays
    if item.is_committed:
        yield "", "unless this is picked, the commits arrive without it"
    if item.history:
        for path, reason in item.history.risks.items():
            yield "!", f"risky: {places.short(path)}, in a commit: {reason}"
        yield from (("M", line) for line in item.history.switches)
        yield "title", item.history.label
        yield from (("", line) for line in item.history.lines)
    if item.is_bundle and item.group == groups.GIT:
        yield from _patch(opened, places, risky)
    for delta in item.files:
        yield delta.kind if item.is_bundle else "title", _heading(delta, places)
    if not (item.is_bundle and item.group == groups.GIT):
        yield from _patch(opened, places, item.deltas)


def _heading(delta: Delta, places: groups.ProjectPlaces) -> str:
    more = warning(delta)
    return f"{delta.kind} {summary.label(delta, places)}" + f"  ({more})" * bool(more)


def _patch(
    opened: WorkspaceView, places: groups.ProjectPlaces, deltas: list[Delta]
) -> Iterator[tuple[str, str]]:
    """The hunks. Git's headers would fill half of a small screen."""
    patch = PatchWriter(opened.changes)
    pairs = patch.pairs(deltas)
    for pair in pairs:
        path = next(version.path for version in reversed(pair) if version)
        if len(pairs) > 1 or path != deltas[-1].path:
            yield "title", places.short(path)
        style = ""
        for line in patch.render(pair, None, binary=False):
            style = pager.patch_style(line, style)
            if style != "title":
                yield style, pager.printable(line)
            elif line.startswith(b"Binary files "):
                yield "", "binary content"
