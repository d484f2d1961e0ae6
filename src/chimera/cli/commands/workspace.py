"""`chimera workspace`: its grammar, and the subcommands that look after whole workspaces."""

from __future__ import annotations

import argparse
import contextlib
import gc
import time
from collections.abc import Callable

from chimera import text
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.cli.terminal.pager import Pager
from chimera.errors import ChimeraError, UsageError
from chimera.policy import options
from chimera.workspace import checkpoints, manage, trash
from chimera.workspace.store import Store


def _list(parser: Parser) -> Handler:
    parser.add_argument("url", metavar="URL", nargs="?", help="list those pushed to this directory")
    parser.switch("--json", "print JSON")

    def run(given: argparse.Namespace) -> int:
        if given.url is not None:
            from chimera.cli.commands import remote

            return remote.listing(given.url, as_json=given.json)
        rows = manage.rows(Store())
        with Pager(paged=False) as screen:
            if given.json:
                screen.json(map(_as_json, rows))
                return 0
            screen.line(f"{'ID':8}  {'AGE':>4}  {'SIZE':>5}  COMMAND", "title")
            for row in rows:
                age, size = text.age(time.time() - row.created), text.size(row.size)
                screen.line(f"{row.id}  {age:>4}  {size:>5}  {_about(row)}")
        return 0

    return run


def _about(row: manage.WorkspaceRow) -> str:
    if row.manifest is None:
        return "[cannot be opened; `chimera workspace diff` says why]"
    command = text.command_line(row.manifest.command)
    marks = [row.manifest.name, "in use" if row.in_use else None, "suspect" * row.manifest.suspect]
    shortened = command if len(command) <= 100 else command[:97] + "..."
    return shortened + "".join(f"  [{mark}]" for mark in marks if mark)


def _as_json(row: manage.WorkspaceRow) -> dict[str, object]:
    described = row.manifest
    return {
        "id": row.id,
        "name": described and described.name,
        "created": row.created,
        "size": row.size,
        "command": described and list(map(text.decode, described.command)),
        "project": described and text.decode(described.project),
        "in_use": row.in_use,
        "suspect": bool(described and described.suspect),
        "problem": row.problem,
    }


def _rm(parser: Parser) -> Handler:
    parser.add_argument("ids", metavar="ID", nargs="+", help="an id, a unique prefix, or a name")
    parser.switch("--now", "delete for good, also from the trash")

    def run(given: argparse.Namespace) -> int:
        status, trashed = 0, []
        for reference in given.ids:
            try:
                if workspace_id := manage.remove_by_reference(Store(), reference, now=given.now):
                    trashed.append(workspace_id)
            except ChimeraError as error:
                console.say(str(error))
                status = 1
        _tell_trashed(trashed)
        return status

    return run


def _tell_trashed(ids: list[str]) -> None:
    if ids:
        which = ids[0] if len(ids) == 1 else "ID"
        console.say(
            f"moved {text.some(ids)} to the trash for {trash.DAYS} days; `chimera workspace "
            f"restore {which}` brings it back, and `rm --now {which}` frees its space"
        )


def _restore(parser: Parser) -> Handler:
    about = "an id, a unique prefix of one, or a name; without it, list the trash"
    parser.add_argument("trashed", metavar="ID", nargs="?", help=about)
    parser.switch("--json", "list the trash as JSON")

    def run(given: argparse.Namespace) -> int:
        store = Store()
        if given.trashed is None:
            _list_trash(store, as_json=given.json)
            return 0
        if given.json:
            raise UsageError("--json goes with the listing; leave out the ID")
        entry = trash.latest(store, given.trashed)
        if note := trash.restore(store, entry):
            console.say(note)
        console.say(f"restored workspace {entry.id}")
        return 0

    return run


def _list_trash(store: Store, *, as_json: bool) -> None:
    trash.expire(store)
    rows = []
    for entry in trash.entries(store):
        its = entry.manifest()
        created, size = (its.created, its.size) if its else (entry.removed, 0)
        rows.append((entry, manage.WorkspaceRow(entry.id, created, size, False, its)))
    with Pager(paged=False) as screen:
        if as_json:
            screen.json(
                {**_as_json(row), "removed": entry.removed, "expires": entry.expires}
                for entry, row in rows
            )
            return
        screen.line(f"{'ID':8}  REMOVED  {'SIZE':>5}  COMMAND", "title")
        for entry, row in rows:
            ago = f"{text.age(time.time() - entry.removed)} ago"
            about = _about(row) if row.manifest else "[cannot be opened]"
            screen.line(f"{row.id}  {ago:>7}  {text.size(row.size):>5}  {about}")


def _age(word: str) -> float:
    """A bare number would be seconds, and so discard all the work of someone who means days."""
    if word.rstrip().lower().endswith(("s", "m", "h", "d")):
        with contextlib.suppress(UsageError):
            return options.seconds(word)
    raise UsageError(
        "--older-than takes a positive time with a unit, such as 30d, 12h or 90m (minutes), "
        f"not {text.quote(word)}"
    )


def _prune(parser: Parser) -> Handler:
    wider = parser.add_mutually_exclusive_group()
    wider.add_argument("--all", action="store_true", help="also those that hold changes")
    wider.add_argument("--older-than", metavar="AGE", help="any not used for this long, such as 7d")
    wider.add_argument("--trash", action="store_true", help="empty the trash instead")
    parser.switch("--now", "delete for good, where those with changes would go to the trash")
    parser.switch("--dry-run", "only list them")
    parser.switch("--json", "print JSON")

    def run(given: argparse.Namespace) -> int:
        age = None if given.older_than is None else _age(given.older_than)
        if given.trash:
            pruned = list(manage.empty_trash(Store(), dry_run=given.dry_run))
        else:
            pruned = list(
                manage.prune(
                    Store(),
                    everything=given.all,
                    older_than=age,
                    dry_run=given.dry_run,
                    now=given.now,
                )
            )
        gone = [each.id for each in pruned]
        with Pager(paged=False) as screen:
            if given.json:
                screen.json(gone)
            for workspace_id in () if given.json else gone:
                screen.line(workspace_id)
        console.say(
            f"{'would remove' if given.dry_run else 'removed'} {text.count(len(gone), 'workspace')}"
        )
        _tell_trashed([each.id for each in pruned if each.is_trashed])
        return 0

    return run


def _name(given: argparse.Namespace) -> str | None:
    return None if given.name is None else options.check_name(given.name)


def _branch(parser: Parser) -> Handler:
    parser.workspace()
    parser.add_argument("--name", help="a name for the copy")

    def run(given: argparse.Namespace) -> int:
        from chimera.workspace.manage import branch

        with (
            Store().open(given.id) as stored,
            branch(stored, _name(given), console.PROGRESS) as copy,
        ):
            console.PROGRESS.end()
            print(copy.id)
        return 0

    return run


def _checkpoint(parser: Parser) -> Handler:
    parser.workspace()
    parser.switch("--list", "take none, and list those that there are")
    parser.switch("--json", "with --list, print JSON")

    def run(given: argparse.Namespace) -> int:
        if given.json and not given.list:
            raise UsageError("--json goes with --list")
        with Store().open(given.id) as stored:
            if not given.list:
                print(checkpoints.take(stored, console.PROGRESS, console.say))
                return 0
            found = checkpoints.listing(stored)
        with Pager(paged=False) as screen:
            if given.json:
                screen.json({"id": c.id, "created": c.created, "size": c.size} for c in found)
                return 0
            screen.line(f"CHECKPOINT  {'AGE':>4}  {'SIZE':>5}", "title")
            for each in found:
                age = text.age(time.time() - each.created)
                screen.line(f"{each.id:10}  {age:>4}  {text.size(each.size):>5}")
        return 0

    return run


def _rollback(parser: Parser) -> Handler:
    parser.workspace()
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="as `checkpoint` printed it")

    def run(given: argparse.Namespace) -> int:
        with Store().open(given.id) as stored:
            checkpoints.roll_back(stored, given.checkpoint, console.PROGRESS, console.say)
            console.say(f"workspace {stored.id} is back at checkpoint {given.checkpoint}")
        return 0

    return run


def _from(module: str, name: str) -> Callable[[Parser], Handler]:
    def fill(parser: Parser) -> Handler:
        handler: Handler = getattr(
            __import__(f"chimera.cli.commands.{module}", fromlist=[name]), name
        )(parser)
        return handler

    return fill


COMMANDS: dict[str, tuple[Callable[[Parser], Handler], str, str]] = {
    "list": (_list, "List the kept workspaces.", "\n--json\ns3://bucket/team"),
    "diff": (_from("diff", "diff"), "Show what a workspace changed.", "ID --stat\nID --patch src/"),
    "review": (
        _from("review", "review"),
        "Go through the changes, pick, and apply.",
        "ID\nID --web",
    ),
    "apply": (
        _from("apply", "apply"),
        "Take the changes in the project to the host.",
        "ID --dry-run\nID src/ README.md",
    ),
    "undo": (_from("apply", "undo"), "Restore what the last apply replaced.", "ID"),
    "sync": (_from("sync", "sync"), "Bring the host's later work into a pinned workspace.", "ID"),
    "checkpoint": (
        _checkpoint,
        "Save a workspace as it is, and print the checkpoint.",
        "ID\nID --list",
    ),
    "rollback": (_rollback, "Discard what was written since a checkpoint.", "ID 1"),
    "branch": (_branch, "Copy a workspace, and print the copy's id.", "ID --name second-try"),
    "rm": (_rm, "Remove workspaces. Unapplied work goes to the trash.", "ID\nID --now"),
    "restore": (_restore, "Bring a workspace back from the trash, or list the trash.", "\nID"),
    "prune": (_prune, "Remove the workspaces that are empty or fully applied.", "--older-than 30d"),
    "export": (
        _from("remote", "export"),
        "Write a workspace to one file.",
        "ID work.tar\nID agent.db",
    ),
    "import": (
        _from("remote", "import_"),
        "Make a workspace from a file, and print its id.",
        "work.tar\nagent.db",
    ),
    "push": (
        _from("remote", "push"),
        "Send a workspace to object storage, and print its URL.",
        "ID s3://bucket/team/fix-login\nID file:///mnt/shared/",
    ),
    "pull": (
        _from("remote", "pull"),
        "Make a workspace from a URL, and print its id.",
        "s3://bucket/team/fix-login\ns3://bucket/team/fix-login --map /home/ann/app=.",
    ),
}
_EXAMPLES = """
examples:
  chimera workspace list
  chimera workspace diff 1a2b3c4d --patch
  chimera workspace apply 1a2b3c4d

Each takes --help."""


def declare(name: str) -> tuple[Parser, Handler]:
    fill, about, examples = COMMANDS[name]
    prog = f"chimera workspace {name}"
    parser = Parser(
        prog, about, "\n".join(f"{prog} {line}".rstrip() for line in examples.split("\n"))
    )
    return parser, fill(parser)


def main(arguments: list[str]) -> int:
    name = arguments[0] if arguments else ""
    if name in ("-h", "--help"):
        print("usage: chimera workspace COMMAND ...\n")
        print("\n".join(f"  {command:12}{about}" for command, (_, about, _) in COMMANDS.items()))
        print(_EXAMPLES)
        return 0
    if name not in COMMANDS:
        wrong = (
            f"there is no workspace command {text.quote(name)}" if name else "a command is missing"
        )
        raise UsageError(f"{wrong}; give one of {', '.join(COMMANDS)}")
    gc.disable()  # These commands make many objects and hardly a cycle.
    parser, run = declare(name)
    given = parser.read(arguments[1:])
    return run(given) if given else 0
