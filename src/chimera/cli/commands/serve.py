"""`chimera serve`: a sandbox that stays."""

from __future__ import annotations

import os
import signal
import sys
from typing import TYPE_CHECKING

from chimera.cli import RUN_FAILURE, staying
from chimera.cli.commands import run
from chimera.cli.terminal import console
from chimera.control.commands import CommandRequest
from chimera.linux import host
from chimera.linux.loop import Loop
from chimera.policy import options
from chimera.supervisor.lasting import Lasting
from chimera.workspace.manifest import SERVE

if TYPE_CHECKING:
    from chimera.supervisor.active import ActiveSandbox

_OPTIONS = (
    options.Option("detach", "", "go to the background once the sandbox is ready", short="-d"),
    *options.OPTIONS,
)
_USAGE = """\
usage: chimera serve [-d] [OPTIONS]

Start a sandbox that stays, and print its id when it is ready. It ends at `chimera stop ID`,
Ctrl-C or SIGTERM. --timeout applies to each command.
"""
_EXAMPLES = """
examples:
  id=$(chimera serve -d --mem 2G)
  chimera exec "$id" make test
  chimera stop "$id\""""


def main(arguments: list[str]) -> int:
    given = staying.read(arguments, "serve", _OPTIONS, "start it, then `chimera exec ID {}`")
    if "help" in given:
        print(_USAGE + run.describe(_OPTIONS) + _EXAMPLES)
        return 0
    cwd = host.working_directory()
    settings = options.parse(given, cwd, host.home())
    readiness = _detach() if "detach" in given else None
    loop = Loop()
    session = Lasting(settings, console.say, loop, owns_process=True)
    wake, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
    staying.on_ending_signals(lambda *_: None)
    loop.watch(wake, lambda _: session.stop())

    def ready(live: ActiveSandbox) -> None:
        print(live.workspace.id, flush=True)
        if readiness is not None:
            os.chdir("/")
            with open(os.devnull, "r+b") as nothing:
                for number in range(3):
                    os.dup2(nothing.fileno(), number)
            os.write(readiness, b"!")

    outcome = session.serve(CommandRequest(SERVE, cwd, {}), ready)
    for warning in outcome.warnings:
        console.say(warning)
    if outcome.status and not outcome.warnings:
        console.say("the sandbox was killed")
    run.sum_up(session, "chimera serve", [])
    return RUN_FAILURE if outcome.status else 0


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
