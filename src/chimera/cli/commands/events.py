"""`chimera events`."""

from __future__ import annotations

import json
import select
import sys
import time
from typing import Any

from chimera import events, text
from chimera.cli.parser import Parser
from chimera.cli.terminal import console
from chimera.control.client import ControlClient, NotRunningError
from chimera.workspace import history, store

_LOOK_AGAIN = 0.1


def main(arguments: list[str]) -> int:
    parser = Parser(
        "chimera events",
        "Show a workspace's events: commands, denials, and what --audit has logged.",
        "chimera events ID --kind denied\nchimera events ID -f --kind exec,connect --json",
    )
    parser.workspace()
    parser.add_argument(
        "-f", "--follow", action="store_true", help="go on until the sandbox has ended"
    )
    parser.add_argument(
        "--kind", metavar="K,K", action="append", help=f"only these: {', '.join(events.KINDS)}"
    )
    parser.switch("--json", "print one JSON object a line")
    given = parser.read(arguments)
    if given is None:
        return 0
    kinds = given.kind and [kind.strip() for kind in ",".join(given.kind).split(",")]
    spell = json.dumps if given.json else line
    with store.Store().open(given.id) as workspace, history.EventReader(workspace, kinds) as reader:
        watch = _connect(workspace) if given.follow else None
        while True:
            is_last = watch is None or select.select([watch], [], [], _LOOK_AGAIN)[0]
            sys.stdout.writelines(spell(event) + "\n" for event in reader.more())
            sys.stdout.flush()
            if is_last:
                break
    if watch:
        watch.close()
    if reader.damaged:
        console.say(f"passed over {text.count(reader.damaged, 'damaged line')} of the log")
    return 0


def _connect(workspace: store.WorkspaceDir) -> ControlClient | None:
    """A connection that asks nothing. A sandbox closes it last of all, however it ends."""
    try:
        return ControlClient(workspace)
    except NotRunningError:
        return None


def line(event: dict[str, Any]) -> str:
    try:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["time"]))
    except (OverflowError, OSError, ValueError):
        when = "?"
    details = [
        f"{text.quote(name)}={_value(value)}"
        for name, value in event.items()
        if name not in ("time", "kind") and value is not None
    ]
    return f"{when}  {text.quote(event['kind']):7}  {' '.join(details)}".rstrip()


def _value(value: object) -> str:
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return f"({text.command_line(value)})"
    return text.quote(value) if isinstance(value, str) else json.dumps(value)
