"""`chimera run`, and what `exec`, `trace` and `serve` share with it."""

from __future__ import annotations

import argparse
import os
import signal

from chimera import api, text
from chimera.cli.parser import Handler, Parser
from chimera.cli.terminal import console

TIMED_OUT = 124
_SHELLS = os.fsencode(os.path.dirname(os.path.dirname(__file__))) + b"/shell"


def declare_run(parser: Parser) -> Handler:
    parser.sandbox_options()
    parser.command()
    return _run


def _run(args: argparse.Namespace) -> int:
    settings = api.parse_options(args.options, args.command, warn=console.say)
    result = api.run_in_foreground(settings, command_of(args.command), reporter=console.PROGRESS)
    return report(result, shows_command=bool(args.command))


def command_of(words: list[str]) -> api.ForegroundCommand:
    """The command that the user typed, or else their shell."""
    if words:
        return api.ForegroundCommand(words, pass_fds=_named_descriptors(words))
    environment = dict(os.environb)
    argv = _shell(environment)
    return api.ForegroundCommand(argv, environment, listed_as=argv[:1])


def _shell(environment: dict[bytes, bytes]) -> tuple[bytes, ...]:
    """The user's shell, with the workspace's id put in front of whatever prompt it sets."""
    shell = environment.get(b"SHELL") or b"/bin/sh"
    name = os.path.basename(shell)
    if name == b"bash":
        return (shell, b"--rcfile", _SHELLS + b"/bashrc")
    if name == b"fish":
        script = text.quote(_SHELLS + b"/prompt.fish").encode()
        return (shell, b"--init-command", b"source " + script)
    if name == b"zsh":
        environment[b"CHIMERA_ZDOTDIR"] = environment.get(b"ZDOTDIR", b"")
        environment[b"ZDOTDIR"] = _SHELLS + b"/zsh"
    else:
        environment[b"PS1"] = b"(chimera $CHIMERA_WORKSPACE) " + environment.get(b"PS1", b"$ ")
    return (shell,)


def _named_descriptors(words: list[str]) -> list[int]:
    """Those that the command names, as `<(...)` makes it do."""
    fds = []
    for word in words:
        for prefix in ("/dev/fd/", "/proc/self/fd/"):
            _, found, number = word.rpartition(prefix)
            if found and number.isascii() and number.isdigit() and os.path.lexists(prefix + number):
                fds.append(int(number))
    return fds


def report(result: api.ForegroundResult, *, shows_command: bool = True) -> int:
    """Say how the command went, and what its sandbox has left. Returns the exit status."""
    status = TIMED_OUT if result.timeout else result.returncode
    console.say_each(result.warnings)
    if result.timeout:
        whose = ", up to the sandbox's own" if result.joined else ""
        console.say(f"time is up after {result.timeout:g} s; --timeout allows more{whose}")
    if status == -signal.SIGSYS:
        console.say("the command was killed by SIGSYS; 32-bit programs cannot run in a sandbox")
    if status not in (-signal.SIGINT, -signal.SIGPIPE):
        console.say_each(result.hints)
    if kept := result.workspace:
        report_kept(kept if shows_command else kept._replace(command=()), "chimera run")
    if status == -signal.SIGINT and result.interrupted and os.getsid(0) != os.getpid():
        _die_of_interrupt()
    return status if status >= 0 else 128 - status


def report_kept(kept: api.KeptWorkspace, resume: str) -> None:
    console.say(kept.summary)
    console.say("workspace kept; continue with:")
    console.write_line(f"  {resume} -w {kept.id} {text.command_line(kept.command)}".rstrip())


def _die_of_interrupt() -> None:
    """A script stops at Ctrl-C only if the command that it waits for dies of the signal.

    So does a loop typed at a shell. No shell waits for the leader of a session.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
