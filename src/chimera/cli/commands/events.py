"""`chimera events`."""

import argparse
import json
import sys
import time
from typing import Any

from chimera import api, text
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console

_POLL_INTERVAL = 0.1


def declare_events(parser: Parser) -> Handler:
    parser.workspace()
    parser.switch("--follow", "go on until the sandbox has ended", short="-f")
    parser.add_argument(
        "--kind", metavar="K,K", action="append", help=f"only these: {', '.join(api.EVENT_KINDS)}"
    )
    parser.switch("--json", "print one JSON object a line")
    return _events


def _events(args: argparse.Namespace) -> int:
    kinds = [kind.strip() for given in args.kind or () for kind in given.split(",")]
    render = json.dumps if args.json else format_event
    with (
        api.RunningSandbox(args.id) as sandbox,
        api.Workspaces().find(sandbox.id).events(*kinds) as reader,
    ):
        is_last = False
        while not is_last:
            is_last = not args.follow or sandbox.wait(_POLL_INTERVAL)
            sys.stdout.writelines(render(event) + "\n" for event in reader.more())
            sys.stdout.flush()
    if reader.damaged:
        console.say(f"passed over {text.count(reader.damaged, 'damaged line')} of the log")
    return 0


def format_event(event: dict[str, Any]) -> str:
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
