"""The `chimera workspace` commands that list, copy, rewind and remove whole workspaces."""

import argparse
import os
import time

from chimera import text
from chimera.api import WorkspaceInfo, Workspaces
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console, pager
from chimera.cli.terminal.pager import Pager
from chimera.errors import ChimeraError, UsageError

_DAMAGED = "[cannot be opened; `chimera workspace diff` says why]"
_MAX_COMMAND = 100


def _workspaces() -> Workspaces:
    return Workspaces(console.PROGRESS)


def declare_list(parser: Parser) -> Handler:
    about = "list those pushed to this directory"
    parser.add_argument("url", metavar="URL", nargs="?", help=about)
    parser.switch("--json", "print JSON")
    return _list


def _list(args: argparse.Namespace) -> int:
    if args.url is not None:
        return _list_pushed(args)
    rows = _workspaces().list()
    with Pager(paged=False) as out:
        if args.json:
            out.json(map(_as_json, rows))
            return 0
        out.line(f"{'ID':8}  {'AGE':>4}  {'SIZE':>5}  COMMAND", "title")
        for row in rows:
            about = _about(row) if row.policy else _DAMAGED
            out.line(f"{row.id}  {_age(row.created):>4}  {text.size(row.size):>5}  {about}")
    return 0


def _list_pushed(args: argparse.Namespace) -> int:
    rows = _workspaces().list_pushed(args.url)
    with Pager(paged=False) as out:
        if args.json:
            out.json(map(_pushed_as_json, rows))
            return 0
        width = max(map(len, ["URL", *(row.id for row in rows)]))
        out.line(f"{'URL':{width}}  {'REV':>3}  {'AGE':>4}  {'SIZE':>5}  COMMAND", "title")
        for row in rows:
            age = _age(row.created) if row.created else ""
            size, about = (text.size(row.size), _command(row)) if row.policy else ("", _DAMAGED)
            out.line(f"{row.id:{width}}  {row.revision:3}  {age:>4}  {size:>5}  {about}")
    return 0


def _age(since: float) -> str:
    return text.age(time.time() - since)


def _command(row: WorkspaceInfo) -> str:
    command = text.command_line(map(os.fsencode, row.command))
    return command if len(command) <= _MAX_COMMAND else command[: _MAX_COMMAND - 3] + "..."


def _about(row: WorkspaceInfo) -> str:
    marks = (row.name, "in use" if row.in_use else None, "suspect" if row.suspect else None)
    return _command(row) + "".join(f"  [{mark}]" for mark in marks if mark)


def _origin(row: WorkspaceInfo) -> dict[str, object]:
    if row.policy is None:
        return {"command": None, "project": None}
    return {"command": list(map(pager.utf8, row.command)), "project": pager.utf8(row.project)}


def _as_json(row: WorkspaceInfo) -> dict[str, object]:
    return {
        "id": row.id,
        "name": row.name,
        "created": row.created,
        "size": row.size,
        **_origin(row),
        "in_use": row.in_use,
        "suspect": row.suspect,
        "problem": row.problem,
    }


def _pushed_as_json(row: WorkspaceInfo) -> dict[str, object]:
    return {
        "url": row.id,
        "name": row.name,
        "revision": row.revision,
        "pushed": row.created,
        "size": row.size if row.policy else None,
        **_origin(row),
        "problem": row.problem,
    }


def declare_rm(parser: Parser) -> Handler:
    parser.add_argument("ids", metavar="ID", nargs="+", help="an id, a unique prefix, or a name")
    parser.switch("--now", "delete for good, also from the trash")
    return _rm


def _rm(args: argparse.Namespace) -> int:
    status, trashed = 0, []
    for reference in args.ids:
        try:
            if workspace_id := _workspaces().remove(reference, now=args.now):
                trashed.append(workspace_id)
        except ChimeraError as error:
            console.say(str(error))
            status = 1
    _say_trashed(trashed)
    return status


def _say_trashed(ids: list[str]) -> None:
    if ids:
        which = ids[0] if len(ids) == 1 else "ID"
        console.say(
            f"moved {text.some(ids)} to the trash for {Workspaces.TRASH_DAYS} days; `chimera "
            f"workspace restore {which}` brings it back, and `rm --now {which}` frees its space"
        )


def declare_restore(parser: Parser) -> Handler:
    about = "an id, a unique prefix of one, or a name; without it, list the trash"
    parser.add_argument("trashed", metavar="ID", nargs="?", help=about)
    parser.switch("--json", "list the trash as JSON")
    return _restore


def _restore(args: argparse.Namespace) -> int:
    if args.trashed is None:
        return _list_trash(args)
    if args.json:
        raise UsageError("--json goes with the listing; leave out the ID")
    console.say(f"restored workspace {_workspaces().restore(args.trashed).id}")
    return 0


def _list_trash(args: argparse.Namespace) -> int:
    rows = _workspaces().trash()
    with Pager(paged=False) as out:
        if args.json:
            out.json(
                _as_json(each) | {"removed": each.removed, "expires": each.expires} for each in rows
            )
            return 0
        out.line(f"{'ID':8}  REMOVED  {'SIZE':>5}  COMMAND", "title")
        for row in rows:
            ago = f"{_age(row.removed)} ago"
            about = _about(row) if row.policy else "[cannot be opened]"
            out.line(f"{row.id}  {ago:>7}  {text.size(row.size):>5}  {about}")
    return 0


def declare_prune(parser: Parser) -> Handler:
    wider = parser.add_mutually_exclusive_group()
    wider.add_argument("--all", action="store_true", help="also those that hold changes")
    wider.add_argument("--older-than", metavar="AGE", help="any not used for this long, such as 7d")
    wider.add_argument("--trash", action="store_true", help="empty the trash instead")
    parser.switch("--now", "delete for good, where those with changes would go to the trash")
    parser.switch("--dry-run", "only list them")
    parser.switch("--json", "print JSON")
    return _prune


def _prune(args: argparse.Namespace) -> int:
    if args.trash:
        pruned = _workspaces().empty_trash(dry_run=args.dry_run)
    else:
        pruned = _workspaces().prune(
            all=args.all, older_than=args.older_than, now=args.now, dry_run=args.dry_run
        )
    with Pager(paged=False) as out:
        if args.json:
            out.json(each.id for each in pruned)
        else:
            for each in pruned:
                out.line(each.id)
    done = "would remove" if args.dry_run else "removed"
    console.say(f"{done} {text.count(len(pruned), 'workspace')}")
    _say_trashed([each.id for each in pruned if each.is_trashed])
    return 0


def declare_branch(parser: Parser) -> Handler:
    parser.workspace()
    parser.add_argument("--name", help="a name for the copy")
    return _branch


def _branch(args: argparse.Namespace) -> int:
    print(_workspaces().find(args.id).branch(name=args.name).id)
    return 0


def declare_checkpoint(parser: Parser) -> Handler:
    parser.workspace()
    parser.switch("--list", "take none, and list those that there are")
    parser.switch("--json", "with --list, print JSON")
    return _checkpoint


def _checkpoint(args: argparse.Namespace) -> int:
    if args.json and not args.list:
        raise UsageError("--json goes with --list")
    workspace = _workspaces().find(args.id)
    if not args.list:
        print(workspace.checkpoint())
        return 0
    found = workspace.checkpoints()
    with Pager(paged=False) as out:
        if args.json:
            out.json({"id": each.id, "created": each.created, "size": each.size} for each in found)
            return 0
        out.line(f"CHECKPOINT  {'AGE':>4}  {'SIZE':>5}", "title")
        for each in found:
            out.line(f"{each.id:10}  {_age(each.created):>4}  {text.size(each.size):>5}")
    return 0


def declare_rollback(parser: Parser) -> Handler:
    parser.workspace()
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="as `checkpoint` printed it")
    return _rollback


def _rollback(args: argparse.Namespace) -> int:
    workspace = _workspaces().find(args.id)
    workspace.rollback(args.checkpoint)
    console.say(f"workspace {workspace.id} is back at checkpoint {args.checkpoint}")
    return 0


def declare_sync(parser: Parser) -> Handler:
    parser.workspace()
    return _sync


def _sync(args: argparse.Namespace) -> int:
    workspace = _workspaces().find(args.id)
    merged = workspace.sync()
    if merged is None:
        console.say(f"workspace {workspace.id} is not pinned, so it follows the host already")
    else:
        listed = f"; merged {text.some(list(map(text.show, merged)))}" if merged else ""
        console.say(f"workspace {workspace.id} has the host's work up to now{listed}")
    return 0
