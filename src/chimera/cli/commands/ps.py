"""`chimera ps` and `chimera stop`."""

from __future__ import annotations

import json
import os
import signal
import time
from typing import Any

from chimera import text
from chimera.cli.parser import Parser
from chimera.cli.terminal import console
from chimera.control.client import ControlClient, NotRunningError
from chimera.errors import ChimeraError
from chimera.workspace import store

# Seconds. A `chimera run` that was suspended with its command answers nothing.
_PATIENCE = 1


def _describe(workspace: store.WorkspaceDir) -> dict[str, Any]:
    manifest = workspace.manifest
    row = {
        "id": workspace.id,
        "name": manifest.name,
        "command": list(map(text.decode, manifest.command)),
    }
    with ControlClient(workspace, _PATIENCE) as client:
        try:
            status = client.request(b"status")
        except TimeoutError:
            return {
                **row,
                "pid": client.server_pid(),
                "engine": None,
                "since": None,
                "running": None,
            }
        numbers = {name: status.number(name.encode()) for name in ("pid", "since", "running")}
        return {**row, "engine": status.string(b"engine"), **numbers}


def _rows() -> list[dict[str, Any]]:
    state, rows = store.Store(), []
    for workspace_id in state.ids():
        if os.path.lexists(state.path_of(workspace_id) + b"/" + store.CONTROL):
            try:
                with state.open(workspace_id) as workspace:
                    rows.append(_describe(workspace))
            except ChimeraError:
                pass  # It has just ended, or was killed.
    return sorted(rows, key=lambda row: row["since"] or 0)


def ps(arguments: list[str]) -> int:
    parser = Parser(
        "chimera ps", "List the sandboxes that are running.", "chimera ps\nchimera ps --json"
    )
    parser.switch("--json", "print JSON")
    given = parser.read(arguments)
    if given is None:
        return 0
    rows = _rows()
    if given.json:
        print(json.dumps(rows, indent=2))
        return 0
    print(f"{'ID':8}  {'AGE':>4}  {'PID':>7}  {'ENGINE':9}  {'RUNNING':>7}  COMMAND")
    for row in rows:
        answers = row["since"] is not None
        age = text.age(time.time() - row["since"]) if answers else "?"
        command = "(serve)" if row["command"] == ["(serve)"] else text.command_line(row["command"])
        marks = f"[{row['name']}] " * bool(row["name"]) + "[suspended] " * (not answers)
        running = row["running"] if answers else "?"
        facts = f"{age:>4}  {row['pid']:>7}  {row['engine'] or '?':9}  {running:>7}"
        print(f"{row['id']}  {facts}  {marks}{command}")
    return 0


def stop(arguments: list[str]) -> int:
    about = "End sandboxes and kill their processes. Each workspace is kept, unless it has --rm."
    parser = Parser("chimera stop", about, "chimera stop 1a2b3c4d\nchimera stop build tests")
    parser.add_argument("ids", metavar="ID", nargs="+", help="an id, a unique prefix, or a name")
    given = parser.read(arguments)
    status = 0
    for reference in given.ids if given else ():
        try:
            with store.Store().open(reference) as workspace, ControlClient(workspace) as client:
                if pid := client.server_pid():
                    os.kill(pid, signal.SIGCONT)
                client.stop()
        except NotRunningError:
            console.say(f"no sandbox is running in workspace {workspace.id}, so none was stopped")
            status = 1
        except ChimeraError as error:
            console.say(str(error))
            status = 1
    return status
