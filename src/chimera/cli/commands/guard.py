"""`chimera guard`."""

import argparse
import json
import os
import pwd
import sys
from typing import Any

from chimera import api, text
from chimera.cli.commands.events import format_event
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.errors import UsageError

_ACTIONS = """\
  serve    be the daemon, as root
  status   your guarded sandboxes and their armed rules; for root, everyone's
  watch    as root, follow the execs, opens, connects and refused calls in CGROUP"""


def declare_guard(parser: Parser) -> Handler:
    parser.details(_ACTIONS)
    parser.add_argument("action", choices=("serve", "status", "watch"))
    parser.add_argument(
        "cgroup", metavar="CGROUP", nargs="?", help="its directory, or as /proc/PID/cgroup has it"
    )
    parser.switch("--json", "print JSON; for watch, one object a line")
    return _guard


def _guard(args: argparse.Namespace) -> int:
    if args.action == "watch":
        if not args.cgroup:
            raise UsageError("watch needs a cgroup; /proc/PID/cgroup names a process's")
        _watch(args.cgroup, as_json=args.json)
    elif args.cgroup is not None:
        raise UsageError(f"{args.action} takes no cgroup")
    elif args.action == "status":
        _status(as_json=args.json)
    elif args.json:
        raise UsageError("serve takes no --json")
    else:
        api.serve_guard(console.say)
    return 0


def _status(*, as_json: bool) -> None:
    sandboxes = api.guarded_sandboxes()
    if as_json:
        print(json.dumps(sandboxes, indent=2))
    elif not sandboxes:
        whose = "" if os.geteuid() == 0 else " of yours"
        console.say(f"the guard is running, and has no sandbox{whose}")
    else:
        print("\n".join(line for sandbox in sandboxes for line in _lines(sandbox)))


def _lines(sandbox: dict[str, Any]) -> list[str]:
    try:
        user = text.show(pwd.getpwuid(sandbox["uid"]).pw_name)
    except KeyError:
        user = str(sandbox["uid"])
    what = "record and rules" if sandbox["audit"] else "rules only"
    return [
        f"{sandbox['workspace']}  {user}  {what}  {text.quote(sandbox['cgroup'])}",
        *(f"  {do:6}  {text.quote(path)}" for do in ("deny", "exempt") for path in sandbox[do]),
    ]


def _watch(cgroup: str, *, as_json: bool) -> None:
    for number, events in enumerate(api.watch_cgroup(cgroup)):
        if number == 0:
            console.say(f"watching {text.quote(cgroup)}; Ctrl-C ends that")
        for event in events:
            print(json.dumps(event, separators=(",", ":")) if as_json else format_event(event))
        sys.stdout.flush()
