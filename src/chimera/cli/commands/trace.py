"""`chimera trace`: `chimera run`, with a handler that prints the command's system calls."""

from __future__ import annotations

import os

from chimera import engines, errors, text
from chimera.cli import RUN_FAILURE
from chimera.cli.commands import run
from chimera.cli.terminal import console
from chimera.errors import UsageError
from chimera.policy import options
from chimera.policy.options import Option
from chimera.tracing import selection
from chimera.tracing.output import TraceOutput
from chimera.tracing.tracers import Counter, Printer

_OPTIONS = (
    Option("filter", "CALLS", "trace only these calls, or with ! all others", True, "-e"),
    Option("output", "FILE", "write the trace to FILE on the host, not to stderr", short="-o"),
    Option("count", "", "print only a table of calls, errors and time, at the end", short="-c"),
    *options.OPTIONS,
)
_USAGE = """\
usage: chimera trace [-e CALLS] [-o FILE] [-c] [OPTIONS] [--] COMMAND [ARG...]

Run COMMAND as `chimera run` does, and print the system calls of all its threads and processes.
"""
_EXAMPLES = f"""
CALLS is a list of names and classes, with commas between them. The classes:
  {" ".join(selection.CLASSES)}

examples:
  chimera trace --rm -e %file make         every path that a build uses
  chimera trace --rm -e '!read,write' ls   all but these two
  chimera trace -c -o calls.txt npm test   which calls, and how often"""


def main(arguments: list[str]) -> int:
    given, words = run.parse(arguments, "trace", _OPTIONS)
    if "help" in given:
        print(_USAGE + run.describe(_OPTIONS) + _EXAMPLES)
        return 0
    if not words:
        raise UsageError("there is no command to trace; try `chimera trace --rm ls`")
    calls = selection.select(given.get("filter", ()))
    settings, command = run.prepare(given, words)
    session = run.session_of(settings)
    engines.candidates(given.get("engine", "auto"), handled=True)  # before FILE is emptied
    path = given.get("output")
    output = TraceOutput(2 if path is None else _create(path))
    tracer = (Counter if "count" in given else Printer)(calls, output)

    outcome = session.run(command._replace(handler=tracer))
    tracer.finish()
    is_cut_short = output.error and not isinstance(output.error, BrokenPipeError)
    if output.error and is_cut_short:
        console.say(errors.explain(output.error, _writing(path)))
    status = run.conclude(session, outcome, words)
    return RUN_FAILURE if is_cut_short else status


def _writing(path: str | None) -> str:
    return "write the trace" + ("" if path is None else f" to {text.show(path)}")


def _create(path: str) -> int:
    if not path:
        raise UsageError("-o got an empty path; is a shell variable unset?")
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOCTTY, 0o666)
    except OSError as error:
        raise UsageError(errors.explain(error, _writing(path), "give -o another file")) from None
