"""`chimera workspace diff`."""

from __future__ import annotations

import argparse
import os

from chimera import api, text
from chimera.cli.commands import remote
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console, pager
from chimera.cli.terminal.pager import Pager
from chimera.errors import UsageError


def declare_diff(parser: Parser) -> Handler:
    parser.add_argument("id", metavar="ID", help="an id, a unique prefix of one, a name, or a URL")
    parser.places()
    parser.switch("--stat", "a summary by group, with every deletion in the project")
    parser.switch("--patch", "a patch for `git apply`, with paths relative to this directory")
    parser.switch("--ignored", "with --patch, also the files that git ignores")
    parser.switch("--json", "print JSON")
    remote.add_map_option(parser)
    return _diff


def _diff(args: argparse.Namespace) -> int:
    if args.stat + args.patch + args.json > 1:
        raise UsageError("give one of --stat, --patch and --json")
    if args.ignored and not args.patch:
        raise UsageError("--ignored goes with --patch; the other listings have those files already")
    workspaces = api.Workspaces(console.PROGRESS)
    if "://" in args.id:
        moves = remote.path_map(args)
        comparing = workspaces.compare_pushed(args.id, *args.paths, map=moves, content=args.patch)
    elif args.map:
        raise UsageError("--map goes with a URL")
    else:
        comparing = workspaces.find(args.id).compare(*args.paths)
    warnings = []
    with Pager() as out, comparing as comparison:
        if args.json:
            out.json(map(as_json, comparison.changes()))
        elif args.stat:
            for style, line in comparison.stat():
                out.line(line, style)
        elif args.patch:
            warnings = _patch(out, comparison, args)
        else:
            _list(out, comparison)
        warnings += comparison.warnings()
    console.say_each(warnings)
    return 0


def as_json(change: api.Change) -> dict[str, object]:
    return {
        "kind": change.kind,
        "path": pager.utf8(change.path),
        "type": change.type,
        "group": change.group,
        "risk": change.risk,
    }


def status_line(kind: str, path: str) -> str:
    return f"{kind} {text.show(pager.utf8(path))}"


def _list(out: Pager, comparison: api.Comparison) -> None:
    if not pager.is_terminal():  # A listing for a program has no column for risks.
        for kind, path in comparison.name_status():
            out.line(status_line(kind, path))
        return
    for change in comparison.changes():
        line = status_line(change.kind, change.path)
        if change.risk:
            out.line(f"{line}  (risky: {change.risk})", "!")
        else:
            out.line(line, change.kind)


def _patch(out: Pager, comparison: api.Comparison, args: argparse.Namespace) -> list[str]:
    """Returns warnings. A program gets only what `git apply` takes, unless PATHs ask for more."""
    is_terminal = pager.is_terminal()
    if is_terminal:
        patch = comparison.patch(
            ".", ignored=args.ignored, outside=True, git="all" if args.paths else "risky"
        )
        for file in patch.files:
            if file.risk:
                out.line(f"risky: {file.risk}", "!")
            for style, line in pager.styled(file.readable_lines()):
                out.line(line, style)
    else:
        patch = comparison.patch(".", ignored=args.ignored)
        for file in patch.files:
            out.raw(file.lines())
    warnings = [f"{patch.ignored}; --ignored or a PATH adds them"] if patch.ignored else []
    if patch.omitted:
        warnings.append(patch.omitted)
    if not is_terminal and (below := patch.directory):
        option = f"--directory={text.quote(os.fsencode(below))}"
        warnings.append(f"paths are relative to this directory, so `git apply` needs {option}")
    return warnings
