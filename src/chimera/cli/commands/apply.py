"""`chimera workspace apply` and `undo`."""

from __future__ import annotations

import argparse
import os
import sys
from typing import NoReturn

from chimera import text
from chimera.api import apply as sequence
from chimera.cli.commands.diff import as_json
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.cli.terminal.pager import Pager
from chimera.errors import ConflictError
from chimera.workspace.apply import proposal as commands
from chimera.workspace.apply.journal import DETACHED
from chimera.workspace.apply.proposal import Proposal
from chimera.workspace.review import outside, summary
from chimera.workspace.store import UNDO, Store, WorkspaceDir
from chimera.workspace.view import WorkspaceView

_MAX_NAMED = 12


def apply(parser: Parser) -> Handler:
    parser.workspace()
    parser.places()
    parser.switch("--all", "also what lies outside the project and its repository")
    parser.switch("--dry-run", "list what would be applied, and write nothing")
    parser.switch("--skip-conflicts", "apply what can be, and leave the rest in the workspace")
    parser.switch("--force", "let the workspace win every conflict; `undo` takes that back")
    parser.switch("--yes", "apply risky changes without asking")
    about = "put all the work, committed or not, on a new branch, and write no file"
    parser.optional_value("--branch", "NAME", about)
    parser.switch("--json", "print what was applied as JSON")
    return _apply


def _apply(given: argparse.Namespace) -> int:
    asked = sequence.request(
        list(map(os.fsencode, given.paths)),
        everything=given.all,
        dry_run=given.dry_run,
        skip_conflicts=given.skip_conflicts,
        force=given.force,
        yes=given.yes,
        branch=given.branch,
        spelled=("--force", "--skip-conflicts"),
    )
    terminal = _Terminal()
    with Store().open(given.id) as stored:
        proposal, warnings = run(stored, asked, terminal)
    if given.dry_run or given.json:
        _list(proposal, json=given.json)
    if proposal.plan.obstacles and not given.skip_conflicts:  # Only a dry run gets here.
        terminal.refuse_obstacles(proposal)
    _name_obstacles(proposal)
    if given.dry_run and not given.yes:
        _name_risks(proposal)
    report(stored.id, proposal, warnings, dry_run=given.dry_run)
    return 0


def run(
    stored: WorkspaceDir, asked: sequence.ApplyRequest, reviewer: sequence.Reviewer
) -> tuple[Proposal, list[str]]:
    def with_warnings(opened: WorkspaceView, proposal: Proposal) -> tuple[Proposal, list[str]]:
        return proposal, commands.warnings(opened, proposal)

    return sequence.run(stored, asked, reviewer, with_warnings, console.PROGRESS, console.say)


def _list(proposal: Proposal, *, json: bool) -> None:
    taken = proposal.plan.taken
    with Pager(paged=False) as out:
        if json:
            out.json(as_json(delta, proposal.places, proposal.risks) for delta in taken)
        for delta in () if json else proposal.files:
            out.line(f"{delta.kind} {text.show(delta.path)}", delta.kind)


def _name_obstacles(proposal: Proposal) -> None:
    for path, obstacle in proposal.plan.obstacles.items():
        what = "conflict" if obstacle.is_conflict else "cannot write"
        console.say(f"{what}: {text.show(path)}: {obstacle.reason}")
        for lost in obstacle.lost:
            if lost != path:
                console.say(f"  the host's {text.show(lost)} would go")


def _name_risks(proposal: Proposal) -> None:
    piles: dict[tuple[bytes, str], list[bytes]] = {}
    for path, reason in proposal.risks.items():
        directory = proposal.places.bulky_root(path) if reason in outside.GENERAL else None
        piles.setdefault((directory or path, reason), []).append(path)
    for (directory, reason), pile in piles.items():
        where = text.show(pile[0])
        if len(pile) > 1:
            where = f"{len(pile):,} files in {text.show(directory)}"
        console.say(f"risky: {where}: {reason}")


class _Terminal:
    def refuse_obstacles(self, proposal: Proposal) -> NoReturn:
        _name_obstacles(proposal)
        hint = "--skip-conflicts applies the rest"
        obstacles = proposal.plan.obstacles.values()
        if all(obstacle.is_conflict for obstacle in obstacles) and not proposal.is_forced:
            hint += ", and --force overwrites the host"
        others = sequence.other_ways(proposal, "--force", "--branch")
        raise ConflictError("; ".join(["nothing was applied", hint, *others]))

    def confirm_risks(self, proposal: Proposal) -> None:
        _name_risks(proposal)
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise ConflictError(
                "nothing was applied, since those are risky; name the other paths to take, "
                "or read those with `diff --patch PATH`, then add --yes"
            )
        import termios

        termios.tcflush(0, termios.TCIFLUSH)  # A guest may have left an answer waiting.
        print("Apply these risky changes too? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
            raise ConflictError("nothing was applied; give PATHs, or use `review`, to pick changes")


def report(workspace_id: str, proposal: Proposal, warnings: list[str], *, dry_run: bool) -> None:
    plan, places = proposal.plan, proposal.places

    def named(some: list[bytes]) -> str:
        return text.some([places.short(path) for path in dict.fromkeys(some)])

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
        files = proposal.skipped_files
        parts = [summary.counts(files)] if files else []
        parts += ["the changes in git"] if len(files) < len(plan.skipped) else []
        console.say(f"skipped, and still in the workspace: {', '.join(parts)}")
    if plan.hidden:
        console.say(
            f"left, since hidden paths are never written: {named([d.path for d in plan.hidden])}; "
            "`diff --patch` shows what the guest wrote there"
        )
    if proposal.left and proposal.is_plain:
        console.say(
            f"left in the workspace, as outside the project: {summary.counts(proposal.left)} "
            f"({text.some(summary.outline(proposal.left, places), _MAX_NAMED)}); "
            "a PATH or --all takes those too"
        )
    elif proposal.left:
        console.say(f"still in the workspace: {summary.counts(proposal.left)}")
    for warning in warnings:
        console.say(warning)
    for commit in proposal.commits[-_MAX_NAMED:]:
        where = f"{commit.id[:7]} on {text.show(commit.branch)}"
        console.say(f"commit {where}: {text.escape(commit.subject)}")
    parts = [summary.counts(proposal.files)] if proposal.files else []
    parts += [text.count(len(proposal.commits), "commit")] if proposal.commits else []
    done = ", ".join(parts) or "the changes in git"
    if proposal.is_empty:
        console.say("nothing to apply")
    elif dry_run:
        console.say(f"would apply: {done}")
    else:
        console.say(f"applied: {done}; `chimera workspace undo {workspace_id}` takes that back")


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
