"""`chimera workspace apply` and `undo`."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack

from chimera import text
from chimera.cli import console, summary
from chimera.cli.diff import as_json
from chimera.cli.parser import Handler, Parser
from chimera.cli.screen import Screen
from chimera.errors import ConflictError, UsageError
from chimera.workspace.apply import commands, foresight
from chimera.workspace.apply.commands import Proposal
from chimera.workspace.apply.journal import DETACHED
from chimera.workspace.opened import Opened
from chimera.workspace.review.groups import Places
from chimera.workspace.store import UNDO, Store


def apply(parser: Parser) -> Handler:
    parser.workspace()
    parser.places()
    parser.switch("--all", "also scratch files, caches and shell history outside the project")
    parser.switch("--dry-run", "list what would be applied, and write nothing")
    parser.switch("--skip-conflicts", "apply what can be, and leave the rest in the workspace")
    parser.switch("--force", "let the workspace win every conflict; `undo` takes that back")
    parser.switch("--yes", "apply risky changes without asking")
    parser.switch("--json", "print what was applied as JSON")
    return _apply


def _apply(given: argparse.Namespace) -> int:
    if given.force and given.skip_conflicts:
        raise UsageError("--force overrides conflicts and --skip-conflicts leaves them; give one")

    def propose(opened: Opened) -> Proposal:
        wanted = list(map(opened.place, given.paths))
        return commands.propose(opened, wanted, everything=given.all, force=given.force)

    with Store().open(given.id) as stored, ExitStack() as stack:
        refuses = not (given.dry_run or given.skip_conflicts or given.force)
        if refuses and (foreseen := foresight.refused(stored, console.PROGRESS, propose)):
            check(foreseen, skip_conflicts=False)
        opened = stack.enter_context(
            commands.applying(stored, console.PROGRESS, console.say, dry_run=given.dry_run)
        )
        proposal = propose(opened)
        places = commands.places_of(opened)
        if given.dry_run:
            _list(proposal, places, json=given.json)
        check(proposal, skip_conflicts=given.skip_conflicts)
        if proposal.risks and not given.yes:
            _confirm(proposal, dry_run=given.dry_run)
        if not given.dry_run:
            commands.carry_out(opened, proposal)
            if given.json:
                _list(proposal, places, json=True)
        report(opened, proposal, dry_run=given.dry_run, by_default=not (given.paths or given.all))
    return 0


def _list(proposal: Proposal, places: Places, *, json: bool) -> None:
    with Screen(paged=False) as out:
        if json:
            out.json(as_json(delta, places, proposal.risks) for delta in proposal.plan.taken)
        for delta in () if json else proposal.plan.taken:
            out.line(f"{delta.kind} {text.show(delta.path)}", delta.kind)


def check(proposal: Proposal, *, skip_conflicts: bool) -> None:
    obstacles = proposal.plan.obstacles
    for path, obstacle in obstacles.items():
        what = "conflict" if obstacle.is_conflict else "cannot write"
        console.say(f"{what}: {text.show(path)}: {obstacle.reason}")
    if obstacles and not skip_conflicts:
        way_out = "--skip-conflicts applies the rest"
        if all(obstacle.is_conflict for obstacle in obstacles.values()):
            way_out += ", and --force overwrites the host"
        raise ConflictError(f"nothing was applied; {way_out}")


def _confirm(proposal: Proposal, *, dry_run: bool) -> None:
    for path, reason in proposal.risks.items():
        console.say(f"risky: {text.show(path)}: {reason}")
    if dry_run:
        return
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise ConflictError(
            "nothing was applied, since those act outside the sandbox later; "
            "name the paths to take, as in `apply ID .`, or read those with `diff --patch PATH`, "
            "then add --yes"
        )
    import termios

    termios.tcflush(0, termios.TCIFLUSH)  # A guest may have left an answer waiting.
    print(
        "These act outside the sandbox later. Apply them? [y/N] ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise ConflictError("nothing was applied; give PATHs, or use `review`, to pick changes")


def report(opened: Opened, proposal: Proposal, *, dry_run: bool, by_default: bool) -> None:
    plan, places = proposal.plan, commands.places_of(opened)

    def named(some: list[bytes]) -> str:
        return text.some([summary.short(path, places) for path in dict.fromkeys(some)])

    if plan.merged:
        console.say(f"merged with the host's edits: {named(plan.merged)}")
    if plan.disarmed:
        console.say(f"without their setuid or setgid bit: {named(plan.disarmed)}")
    if plan.spared:
        console.say(
            "git objects that the guest pruned stay, since the repository has been used "
            "on the host; `git gc` removes those that nothing needs"
        )
    if plan.skipped:
        console.say(f"skipped, and still in the workspace: {summary.counts(plan.skipped)}")
    if plan.hidden:
        console.say(
            f"left, since hidden paths are never written: {named([d.path for d in plan.hidden])}"
        )
    if proposal.left and by_default:
        bundles = [
            summary.bundle(delta.path, places.group(delta.path), places) for delta in proposal.left
        ]
        console.say(
            f"left {text.count(len(proposal.left), 'change')} to scratch files, caches and history "
            f"({named(list(filter(None, bundles)))}); --all or a PATH takes those too"
        )
    elif proposal.left:
        console.say(f"still in the workspace: {summary.counts(proposal.left)}")
    if not plan.taken:
        console.say("nothing to apply")
    elif dry_run:
        console.say(f"would apply: {summary.counts(plan.taken)}")
    else:
        undo = f"chimera workspace undo {opened.stored.id}"
        console.say(f"applied: {summary.counts(plan.taken)}; `{undo}` takes that back")


def undo(parser: Parser) -> Handler:
    parser.workspace()
    return _undo


def _undo(given: argparse.Namespace) -> int:
    with Store().open(given.id) as stored:
        was_rolled_back = stored.has(UNDO + b"/" + DETACHED)
        restored = commands.undo(stored, console.PROGRESS, console.say)
    rest = "the changes are back in the workspace"
    if was_rolled_back:
        rest = "the workspace stays as the rollback left it"
    console.say(f"restored {text.count(len(restored), 'path')}; {rest}")
    return 0
