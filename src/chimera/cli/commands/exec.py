"""`chimera exec`: a command in a sandbox that is running."""

import argparse
import os

from chimera import api
from chimera.cli.commands import run
from chimera.cli.parser import Handler, Parser
from chimera.errors import UsageError


def declare_exec(parser: Parser) -> Handler:
    parser.details("It gets this process's descriptors and variables. `chimera ps` lists the IDs.")
    parser.add_argument(
        "-C", "--cwd", metavar="DIR", help="start in DIR, not in the current directory"
    )
    parser.sandbox_options(only=("env", "timeout"))
    parser.workspace()
    parser.command()
    return _exec


def _exec(args: argparse.Namespace) -> int:
    if args.cwd == "":
        raise UsageError("--cwd got an empty path; is a shell variable unset?")
    cwd = None if args.cwd is None else os.path.realpath(os.fsencode(args.cwd))
    policy = api.parse_options(args.options, cwd=cwd).policy
    command = run.command_of(args.command)
    return run.report(
        api.exec_in_foreground(args.id, command, cwd=cwd, env=policy.env, timeout=policy.timeout)
    )
