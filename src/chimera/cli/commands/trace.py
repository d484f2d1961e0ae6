"""`chimera trace`: `chimera run`, with a handler that prints the command's system calls."""

import argparse
import os

from chimera import api, errors, text
from chimera.cli.commands import RUN_FAILURE, run
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console
from chimera.errors import UsageError


def declare_trace(parser: Parser) -> Handler:
    parser.details(
        "CALLS is a list of names and classes, with commas between them. The classes:\n"
        f"  {' '.join(api.CALL_CLASSES)}"
    )
    parser.add_argument(
        "-e",
        "--filter",
        metavar="CALLS",
        action="append",
        default=[],
        help="trace only these calls, or with ! all others",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write the trace to FILE on the host, not to stderr"
    )
    parser.switch("--count", "print only a table of calls, errors and time, at the end", short="-c")
    parser.sandbox_options()
    parser.command()
    return _trace


def _trace(args: argparse.Namespace) -> int:
    if not args.command:
        raise UsageError("there is no command to trace; try `chimera trace --rm ls`")
    calls = api.select_calls(args.filter)
    settings = api.parse_options(args.options, args.command, warn=console.say)
    api.check_handler_support(settings)  # before FILE is emptied
    fd = 2 if args.output is None else _create(args.output)
    tracer = api.CallCounter(calls, fd) if args.count else api.CallPrinter(calls, fd)
    command = run.command_of(args.command)
    result = api.run_in_foreground(
        settings, command, system_calls=tracer, reporter=console.PROGRESS
    )
    error = tracer.finish()
    if error is None or isinstance(error, BrokenPipeError):
        return run.report(result)
    console.say(errors.explain(error, _writing(args.output)))
    run.report(result)
    return RUN_FAILURE


def _writing(path: str | None) -> str:
    return "write the trace" + ("" if path is None else f" to {text.show(path)}")


def _create(path: str) -> int:
    if not path:
        raise UsageError("-o got an empty path; is a shell variable unset?")
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOCTTY, 0o666)
    except OSError as error:
        raise UsageError(errors.explain(error, _writing(path), "give -o another file")) from None
