"""`chimera serve`: a sandbox that stays."""

import argparse
import os
import sys

from chimera import api
from chimera.cli.commands import RUN_FAILURE, run
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console


def declare_serve(parser: Parser) -> Handler:
    parser.details(
        "It ends at `chimera stop ID`, Ctrl-C or SIGTERM. --timeout applies to each command."
    )
    parser.switch("--detach", "go to the background once the sandbox is ready", short="-d")
    parser.sandbox_options()
    parser.no_command("start it, then `chimera exec ID {}`")
    return _serve


def _serve(args: argparse.Namespace) -> int:
    settings = api.parse_options(args.options)
    readiness = _detach() if args.detach else None

    def ready(id: str) -> None:
        print(id, flush=True)
        if readiness is not None:
            os.chdir("/")
            with open(os.devnull, "r+b") as nothing:
                for number in range(3):
                    os.dup2(nothing.fileno(), number)
            os.write(readiness, b"!")

    result = api.serve_in_foreground(settings, ready, warn=console.say)
    console.say_each(result.warnings)
    if result.returncode and not result.warnings:
        console.say("the sandbox was killed")
    if result.workspace:
        run.report_kept(result.workspace, "chimera serve")
    return RUN_FAILURE if result.returncode else 0


def _detach() -> int:
    """Returns, in a new session, a pipe to write to when ready. The caller waits for that."""
    waiting, readiness = os.pipe()
    sys.stdout.flush()
    if child := os.fork():
        os.close(readiness)
        is_ready = os.read(waiting, 1)
        os._exit(0 if is_ready else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) & 255)
    os.setsid()
    # A caller that waits for the end of an inherited pipe would wait for as long as the sandbox.
    os.closerange(3, readiness)
    os.closerange(readiness + 1, os.sysconf("SC_OPEN_MAX"))
    return readiness
