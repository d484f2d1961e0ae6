"""`chimera guard`."""

from __future__ import annotations

import json
import os
import pwd
import select
import sys
import time
from contextlib import closing
from typing import Any

from chimera import jsontext, text
from chimera.cli.commands import events
from chimera.cli.parser import Parser
from chimera.cli.terminal import console
from chimera.errors import UsageError
from chimera.guard import layout, records
from chimera.guard.client import GuardClient

_COUNT_EVERY = 1.0


def main(arguments: list[str]) -> int:
    parser = Parser(
        "chimera guard",
        "The optional daemon behind `run --guard`, which records and rules sandboxes with eBPF.\n\n"
        "  serve    be the daemon, as root\n"
        "  status   your guarded sandboxes and their armed rules; for root, everyone's\n"
        "  watch    as root, follow the execs, opens, connects and refused calls in CGROUP",
        "sudo chimera guard serve\nchimera guard status --json\n"
        "sudo chimera guard watch /system.slice/cron.service",
    )
    parser.add_argument("action", choices=("serve", "status", "watch"))
    parser.add_argument(
        "cgroup", metavar="CGROUP", nargs="?", help="its directory, or as /proc/PID/cgroup has it"
    )
    parser.switch("--json", "print JSON; for watch, one object a line")
    given = parser.read(arguments)
    if given is None:
        return 0
    if given.action == "watch":
        if not given.cgroup:
            raise UsageError("watch needs a cgroup; /proc/PID/cgroup names a process's")
        _watch(given.cgroup, as_json=given.json)
    elif given.cgroup is not None:
        raise UsageError(f"{given.action} takes no cgroup")
    elif given.action == "status":
        _status(as_json=given.json)
    elif given.json:
        raise UsageError("serve takes no --json")
    else:
        from chimera.guard.daemon import server

        server.serve(console.say)
    return 0


def _status(*, as_json: bool) -> None:
    with closing(GuardClient()) as client:
        sandboxes = client.sandboxes()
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
    tally = records.LossCounter()

    def show(kind: str, fields: dict[str, Any]) -> None:
        line = jsontext.dumps({"time": round(time.time(), 6), "kind": kind, **fields})
        print(line if as_json else events.line(json.loads(line)))

    def hear(record: bytes) -> None:
        kind, fields = records.decode(record)
        tally.known[kind] += 1
        show(layout.KINDS[kind], fields)

    with closing(GuardClient(hear)) as client:
        client.request("watch", path=text.decode(os.fsencode(cgroup)).removeprefix("0::"))
        console.say(f"watching {text.quote(cgroup)}; Ctrl-C ends that")
        while True:
            deadline = time.monotonic() + _COUNT_EVERY
            while (left := deadline - time.monotonic()) > 0:
                sys.stdout.flush()
                if select.select([client], [], [], left)[0]:
                    client.listen()
            for kind, count in tally.losses(client.request("sync")["made"]).items():
                show("dropped", {"of": kind, "count": count})
