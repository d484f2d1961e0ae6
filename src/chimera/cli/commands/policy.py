"""`chimera policy`."""

from __future__ import annotations

import argparse
import json
import os

from chimera import api, text
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.errors import UsageError, WorkspaceError

_ACTIONS = """\
  show    the policy in force; for a workspace that is not running, the stored one
  deny    hide PATH from the next open on; refuse HOST, and cut its connections
  allow   lift a denial that `deny` has made; open HOST
  reset   take back all of those"""


def declare_policy(parser: Parser) -> Handler:
    parser.details(_ACTIONS)
    parser.add_argument("action", choices=("show", "deny", "allow", "reset"))
    parser.workspace()
    parser.add_argument(
        "--path", metavar="PATH", action="append", default=[], help="may be given several times"
    )
    parser.add_argument(
        "--host", metavar="HOST", action="append", default=[], help="HOST[:PORT], likewise"
    )
    parser.switch("--json", "print the policy that results as JSON")
    return _policy


def _policy(args: argparse.Namespace) -> int:
    is_named = bool(args.path or args.host)
    if is_named != (args.action in ("deny", "allow")):
        raise UsageError(f"{args.action} {'takes no' if is_named else 'needs'} --path or --host")
    with api.RunningSandbox(args.id) as sandbox:
        try:
            report = _act(sandbox, args)
        except api.NotRunningError:
            flag = f"--{args.action}-host HOST" if args.host else "--hide PATH"
            raise WorkspaceError(
                f"no sandbox is running in workspace {sandbox.id}; for the next one, use "
                f"`chimera run -w {sandbox.id} {flag}`"
            ) from None
    fields = report._asdict()
    console.say_each(fields.pop("warnings"))
    if args.json:
        print(json.dumps(fields, indent=2))
    elif args.action == "show":
        print("\n".join(_lines(report)) or "# only the defaults")
    return 0


def _act(sandbox: api.RunningSandbox, args: argparse.Namespace) -> api.PolicyReport:
    match args.action:
        case "deny":
            return sandbox.deny(paths=args.path, hosts=args.host)
        case "allow":
            return sandbox.allow(paths=args.path, hosts=args.host)
        case "reset":
            return sandbox.reset_policy()
    return sandbox.policy()


def _lines(report: api.PolicyReport) -> list[str]:
    """The options that would give this policy, a line each, and then the live rules."""
    lines = []
    for name, value in report.policy.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            if name == "mapped":
                lines.append(f"--{item[0]} {text.quote(':'.join(item[1:]))}")
            elif name == "hide_patterns":
                lines.append(f"--hide {text.quote(os.path.join(*item))}")
            elif name != "imported":
                is_imported = isinstance(item, str) and item in report.policy.get("imported", ())
                line = flag if item is True else f"{flag} {text.quote(str(item))}"
                lines.append(f"{line}  # imported: it only restricts" if is_imported else line)
    lines += [f"{rule['action']} --host {text.quote(rule['host'])}" for rule in report.hosts]
    return lines + [f"deny --path {text.quote(rule['path'])}" for rule in report.denied]
