"""`chimera ps` and `chimera stop`."""

from __future__ import annotations

import argparse
import json
import time

from chimera import api, text
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.errors import ChimeraError


def declare_ps(parser: Parser) -> Handler:
    parser.switch("--json", "print JSON")
    return _ps


def _ps(args: argparse.Namespace) -> int:
    sandboxes = api.RunningSandbox.all()
    if args.json:
        print(json.dumps([status._asdict() for status in sandboxes], indent=2))
        return 0
    print(f"{'ID':8}  {'AGE':>4}  {'PID':>7}  {'ENGINE':9}  {'RUNNING':>7}  COMMAND")
    for status in sandboxes:
        print(_row(status))
    return 0


def _row(status: api.SandboxStatus) -> str:
    command = "(serve)" if status.command == ["(serve)"] else text.command_line(status.command)
    if status.since is None:
        age, running, command = "?", "?", f"[suspended] {command}"
    else:
        age, running = text.age(time.time() - status.since), str(status.running)
    if status.name:
        command = f"[{status.name}] {command}"
    return (
        f"{status.id}  {age:>4}  {status.pid:>7}  {status.engine or '?':9}  {running:>7}  {command}"
    )


def declare_stop(parser: Parser) -> Handler:
    parser.add_argument("ids", metavar="ID", nargs="+", help="an id, a unique prefix, or a name")
    return _stop


def _stop(args: argparse.Namespace) -> int:
    status = 0
    for reference in args.ids:
        try:
            with api.RunningSandbox(reference) as sandbox:
                sandbox.stop()
        except api.NotRunningError:
            console.say(f"no sandbox is running in workspace {sandbox.id}, so none was stopped")
            status = 1
        except ChimeraError as error:
            console.say(str(error))
            status = 1
    return status
