"""`chimera policy`."""

from __future__ import annotations

import json
import os
from typing import Any

from chimera import jsontext, paths, text
from chimera.cli.parser import Parser
from chimera.cli.terminal import console
from chimera.control.client import ControlClient, NotRunningError
from chimera.errors import UsageError, WorkspaceError
from chimera.linux import host
from chimera.workspace import store

# Seconds. A `chimera run` that was suspended with its command answers nothing.
_PATIENCE = 30


def main(arguments: list[str]) -> int:
    parser = Parser(
        "chimera policy",
        "Show a sandbox's policy, or change it for paths and hosts until the sandbox ends.\n\n"
        "  show    the policy in force; for a workspace that is not running, the stored one\n"
        "  deny    hide PATH from the next open on; refuse HOST, and cut its connections\n"
        "  allow   lift a denial that `deny` has made; open HOST\n"
        "  reset   take back all of those",
        "chimera policy deny ID --path ~/notes\n"
        "chimera policy allow ID --host pypi.org\nchimera policy show ID --json",
    )
    parser.add_argument("action", choices=("show", "deny", "allow", "reset"))
    parser.workspace()
    parser.add_argument("--path", action="append", default=[], help="may be given several times")
    parser.add_argument("--host", action="append", default=[], help="HOST[:PORT], likewise")
    parser.switch("--json", "print the policy that results as JSON")
    given = parser.read(arguments)
    if given is None:
        return 0
    is_named = bool(given.path or given.host)
    if is_named != (given.action in ("deny", "allow")):
        raise UsageError(f"{given.action} {'takes no' if is_named else 'needs'} --path or --host")
    fields = [(b"action", given.action.encode()), *((b"path", _path(p)) for p in given.path)]
    fields += [(b"host", os.fsencode(host)) for host in given.host]
    with store.Store().open(given.id) as workspace:
        try:
            shown = _ask(workspace, fields)
        except NotRunningError:
            if given.action != "show":
                flag = f"--{given.action}-host HOST" if given.host else "--hide PATH"
                raise WorkspaceError(
                    f"no sandbox is running in workspace {workspace.id}; for the next one, use "
                    f"`chimera run -w {workspace.id} {flag}`"
                ) from None
            stored = json.loads(jsontext.dumps(workspace.manifest.policy.to_json()))
            shown = {
                "running": False,
                "policy": stored,
                "denied": [],
                "hosts": [],
                "enforced": None,
            }
    if given.json:
        print(json.dumps(shown, indent=2))
    elif given.action == "show":
        print("\n".join(_lines(shown)) or "# only the defaults")
    return 0


def _path(given: str) -> bytes:
    if not given:
        raise UsageError("--path got an empty path; is a shell variable unset?")
    path = os.fsencode(os.path.expanduser(given))
    path = path if path.startswith(b"/") else os.path.join(host.working_directory(), path)
    return path if b".." in path.split(b"/") else paths.normal(path)


def _ask(workspace: store.WorkspaceDir, fields: list[tuple[bytes, bytes]]) -> dict[str, Any]:
    with ControlClient(workspace, _PATIENCE) as client:
        try:
            reply = client.request(b"policy", fields)
        except TimeoutError:
            raise WorkspaceError(
                f"sandbox {workspace.id} does not answer; if it is suspended, resume it and "
                "see with `chimera policy show` what has come of this"
            ) from None
    for note in reply.get(b"note", ()):
        console.say(text.decode(note))
    return {
        "running": True,
        "policy": jsontext.loads(reply.word(b"policy")),
        "denied": [{"path": text.decode(path)} for path in reply.get(b"denied", ())],
        "hosts": [
            dict(zip(("action", "host"), text.decode(rule).split(" ", 1), strict=True))
            for rule in reply.get(b"host", ())
        ],
        "enforced": reply.string(b"enforced"),
    }


def _lines(shown: dict[str, Any]) -> list[str]:
    """The options that would give this policy, a line each, and then the live rules."""
    lines = []
    for name, value in shown["policy"].items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            if name == "mapped":
                lines.append(f"--{item[0]} {text.quote(':'.join(item[1:]))}")
            elif name == "hide_patterns":
                lines.append(f"--hide {text.quote(os.path.join(*item))}")
            elif name != "imported":
                is_imported = isinstance(item, str) and item in shown["policy"].get("imported", ())
                line = flag if item is True else f"{flag} {text.quote(str(item))}"
                lines.append(line + "  # imported: it only restricts" * is_imported)
    lines += [f"{rule['action']} --host {text.quote(rule['host'])}" for rule in shown["hosts"]]
    return lines + [f"deny --path {text.quote(rule['path'])}" for rule in shown["denied"]]
