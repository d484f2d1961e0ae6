"""`chimera workspace apply` and `undo`."""

import argparse
from typing import NoReturn

from chimera import text
from chimera.api import ApplyPlan, Reviewer, Workspaces
from chimera.cli.commands.diff import as_json, status_line
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.cli.terminal.pager import Pager
from chimera.errors import ConflictError, UsageError


def declare_apply(parser: Parser) -> Handler:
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


def _apply(args: argparse.Namespace) -> int:
    if args.force and args.skip_conflicts:
        raise UsageError("--force overrides conflicts and --skip-conflicts leaves them; give one")
    workspace, reviewer = Workspaces(console.PROGRESS).find(args.id), _TerminalReviewer(args.force)
    applied = workspace.apply(
        *args.paths,
        all=args.all,
        dry_run=args.dry_run,
        skip_conflicts=args.skip_conflicts,
        force=args.force,
        yes=args.yes,
        branch=False if args.branch is None else args.branch,
        reviewer=reviewer,
    )
    with Pager(paged=False) as out:
        if args.json:
            out.json(map(as_json, applied.changes))
        elif args.dry_run:
            for kind, path in applied.name_status():
                out.line(status_line(kind, path), kind)
    if applied.conflicts and not args.skip_conflicts:  # Only a dry run gets here.
        reviewer.refuse(applied)
    console.say_each(applied.describe_conflicts())
    if args.dry_run and not args.yes:
        console.say_each(applied.describe_risks())
    console.say_each(applied.report())
    return 0


class _TerminalReviewer(Reviewer):
    """Lists conflicts and risks on standard error, and asks if there is a terminal."""

    def __init__(self, is_forced: bool) -> None:
        self._is_forced = is_forced

    def refuse(self, plan: ApplyPlan) -> NoReturn:
        console.say_each(plan.describe_conflicts())
        hint = "--skip-conflicts applies the rest"
        if not (plan.unwritable or self._is_forced):
            hint += ", and --force overwrites the host"
        others = plan.hints("--force", "--branch")
        raise ConflictError("; ".join(["nothing was applied", hint, *others]))

    def confirm(self, plan: ApplyPlan) -> None:
        console.say_each(plan.describe_risks())
        if not console.can_ask():
            raise ConflictError(
                "nothing was applied, since those are risky; name the other paths to take, "
                "or read those with `diff --patch PATH`, then add --yes"
            )
        if not console.ask("Apply these risky changes too?"):
            raise ConflictError("nothing was applied; give PATHs, or use `review`, to pick changes")


def declare_undo(parser: Parser) -> Handler:
    parser.workspace()
    return _undo


def _undo(args: argparse.Namespace) -> int:
    undone = Workspaces(console.PROGRESS).find(args.id).undo()
    rest = "the changes are back in the workspace"
    if undone.after_rollback:
        rest = "the workspace stays as the rollback left it"
    console.say(f"restored {text.count(len(undone.restored), 'path')}; {rest}")
    return 0
