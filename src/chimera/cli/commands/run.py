"""`chimera run`. It parses its own flags, since argparse takes longer to import than a run."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from chimera import paths, text
from chimera.cli.terminal import console
from chimera.control.commands import CommandRequest
from chimera.errors import UsageError
from chimera.linux import host
from chimera.linux.loop import Loop
from chimera.policy import options
from chimera.policy.options import AGENTS
from chimera.supervisor.supervisor import Supervisor
from chimera.workspace import store

if TYPE_CHECKING:
    from chimera.control.commands import CommandResult
    from chimera.policy.visibility.closed import Visibility

TIMED_OUT = 124
_SIGINT, _SIGPIPE, _SIGSYS = 2, 13, 31
_SHELL_MARKS = str.maketrans(dict.fromkeys("\"'`;|&<>()=", " "))
_MAX_WORDS = 200
_SHELLS = os.fsencode(os.path.dirname(os.path.dirname(__file__))) + b"/shell"

_USAGE = """\
usage: chimera run [OPTIONS] [--] [COMMAND [ARG...]]

Run COMMAND, or your shell, with every write kept in a workspace. Options end at COMMAND.
"""
_EXAMPLES = """
examples:
  chimera run claude                  an agent, with the profile of that name
  chimera run npm install             try it, then `chimera workspace diff ID`
  chimera run --rm --net none make    no network, and nothing kept
  chimera run -w 1a2b3c4d bash        go on in a workspace"""


def parse(
    arguments: list[str], name: str = "run", table: tuple[options.Option, ...] = options.OPTIONS
) -> tuple[dict[str, Any], list[str]]:
    """The options by name, and the command. `--help` gives the option `help`."""
    known = {flag: o for o in table for flag in (o.flag, o.short) if flag}
    given: dict[str, Any] = {}
    rest = arguments[::-1]
    while rest and rest[-1].startswith("-") and rest[-1] != "-":
        word = rest.pop()
        if word == "--":
            break
        if word in ("-h", "--help"):
            return {"help": True}, []
        flag, attached, value = (
            word.partition("=") if word[1] == "-" else (word[:2], word[2:], word[2:])
        )
        option = known.get(flag)
        if option is None:
            raise UsageError(_unknown(flag, list(known), name))
        if not option.value:
            if attached:
                raise UsageError(f"{flag} takes no value")
            given[option.name] = True
            continue
        if not attached:
            if not rest or rest[-1] == "--" or rest[-1] in known:
                raise UsageError(f"{flag} needs a value: {flag} {option.value}")
            value = rest.pop()
        given[option.name] = [*given.get(option.name, ()), value] if option.many else value
    return given, rest[::-1]


def _unknown(flag: str, flags: list[str], name: str) -> str:
    import difflib

    if any(flag in (option.flag, option.short) for option in options.OPTIONS):
        return f"{flag} is an option of run, but not of {name}; see `chimera {name} --help`"
    near = difflib.get_close_matches(flag, flags, 1, 0.7)
    hint = f"did you mean {near[0]}?" if near else f"`chimera {name} --help` lists them"
    return f"there is no option {text.quote(flag)}; {hint}"


def describe(table: tuple[options.Option, ...]) -> str:
    rows = [
        (f"{o.short}, " * bool(o.short) + f"{o.flag} {o.value}".rstrip(), o.help) for o in table
    ]
    width = max(len(flags) for flags, _ in rows)
    return "\n" + "".join(f"  {f:{width}}  {about}\n" for f, about in rows)


def _shell(environment: dict[bytes, bytes]) -> tuple[bytes, ...]:
    """The user's shell, with the workspace's id put in front of whatever prompt it sets."""
    shell = environment.get(b"SHELL") or b"/bin/sh"
    name = os.path.basename(shell)
    if name == b"bash":
        return (shell, b"--rcfile", _SHELLS + b"/bashrc")
    if name == b"fish":
        return (
            shell,
            b"--init-command",
            b"source " + text.quote(_SHELLS + b"/prompt.fish").encode(),
        )
    if name == b"zsh":
        environment[b"CHIMERA_ZDOTDIR"] = environment.get(b"ZDOTDIR", b"")
        environment[b"ZDOTDIR"] = _SHELLS + b"/zsh"
    else:
        environment[b"PS1"] = b"(chimera $CHIMERA_WORKSPACE) " + environment.get(b"PS1", b"$ ")
    return (shell,)


def _descriptors(words: list[str]) -> dict[int, int]:
    """The standard streams, and those that the command names, as `<(...)` makes it do."""
    fds = {0: 0, 1: 1, 2: 2}
    for word in words:
        for directory in ("/dev/fd/", "/proc/self/fd/"):
            _, found, number = word.rpartition(directory)
            if (
                found
                and number.isascii()
                and number.isdigit()
                and os.path.lexists(directory + number)
            ):
                fds[int(number)] = int(number)
    return fds


def main(arguments: list[str]) -> int:
    given, words = parse(arguments)
    if "help" in given:
        print(_USAGE + describe(options.OPTIONS) + _EXAMPLES)
        return 0
    settings, command = prepare(given, words)
    if settings.workspace is not None or settings.from_ is not None or settings.policy.on_deny:
        from chimera.cli import indirect

        if ended := indirect.run(settings, command):
            return conclude(*ended, words)
    session = session_of(settings)
    return conclude(session, session.run(command), words)


def command_of(words: list[str], cwd: bytes) -> CommandRequest:
    command = CommandRequest(tuple(map(os.fsencode, words)), cwd, _descriptors(words))
    if words:
        return command
    environment = dict(os.environb)
    argv = _shell(environment)
    return command._replace(argv=argv, environment=environment, shown=argv[:1])


def prepare(given: dict[str, Any], words: list[str]) -> tuple[options.Settings, CommandRequest]:
    cwd = host.working_directory()
    command = command_of(words, cwd)._replace(typed=tuple(map(os.fsencode, words[1:])))
    if words and os.path.basename(words[0]) in AGENTS:
        from chimera.api import agents

        return agents.settings_for(given, words, cwd, host.home()), command
    return options.parse(given, cwd, host.home()), command


def session_of(settings: options.Settings) -> Supervisor:
    return Supervisor(settings, console.say, Loop(), owns_process=True, progress=console.PROGRESS)


def conclude(session: Supervisor | None, outcome: CommandResult, words: list[str]) -> int:
    """Say how the command went, and its sandbox if that has ended. Returns the exit status."""
    status = TIMED_OUT if outcome.timeout else os.waitstatus_to_exitcode(outcome.status)
    for warning in outcome.warnings:
        console.say(warning)
    if status not in (0, -_SIGINT, -_SIGPIPE):
        _explain_failure(outcome, status, words, in_detail=session is not None)
    if session:
        sum_up(session, "chimera run", words)
    if status == -_SIGINT and outcome.interrupted and os.getsid(0) != os.getpid():
        _die_of_interrupt()
    return status if status >= 0 else 128 - status


def sum_up(session: Supervisor, resume: str, words: list[str]) -> None:
    if session.workspace_id:
        console.say(_summary(session))
        console.say("workspace kept; continue with:")
        command = text.command_line(session.conceal(tuple(map(os.fsencode, words))))
        console.tell(f"  {resume} -w {session.workspace_id} {command}".rstrip())


def _die_of_interrupt() -> None:
    """A script stops at Ctrl-C only if the command that it waits for dies of the signal.

    So does a loop typed at a shell. No shell waits for the leader of a session.
    """
    import signal

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


def _explain_failure(
    outcome: CommandResult, status: int, words: list[str], *, in_detail: bool
) -> None:
    """A harness runs many commands in one sandbox, and each `grep` that finds nothing fails."""
    if outcome.timeout:
        whose = "" if in_detail else ", up to the sandbox's own"
        console.say(f"time is up after {outcome.timeout:g} s; --timeout allows more{whose}")
    if status == -_SIGSYS:
        console.say("the command was killed by SIGSYS; 32-bit programs cannot run in a sandbox")
    if outcome.withheld and in_detail:
        names = [text.quote(name) for name in outcome.withheld]
        console.say(f"withheld variables: {text.some(names, 30)}; pass one with --env {names[0]}")
    if outcome.closed and in_detail:
        console.say(_explain_closed(outcome.closed, words))
    if outcome.credentials and in_detail:
        shown = list(map(_from_home, outcome.credentials))
        console.say(
            f"hidden credentials: {text.some(shown, 30)}; reveal one with --show {shown[0]}"
        )


def _explain_closed(visibility: Visibility, words: list[str]) -> str:
    """Names a path if the command has one, be it inside a script or behind a symlink."""
    state = os.path.realpath(store.location())
    for word in " ".join(words).translate(_SHELL_MARKS).split()[:_MAX_WORDS]:
        path = os.path.realpath(os.path.expanduser(os.fsencode(word.replace("$HOME/", "~/"))))
        if os.path.exists(path) and not (visibility.shows(path) or paths.within(path, state)):
            return f"{_from_home(path)} is closed to guests; --show {_from_home(path)} opens it"
    return "of homes and drives, guests see only the project and its tools; --show PATH opens more"


def _from_home(path: bytes) -> str:
    home = host.home().rstrip(b"/") + b"/"
    return "~/" + text.quote(path[len(home) :]) if path.startswith(home) else text.quote(path)


def _summary(session: Supervisor) -> str:
    said = "no changes"
    if session.changes:
        from chimera.workspace.review import summary

        said = summary.one_line(session.changes, session.project, session.workspace_id)
    if through := list(map(text.show, session.written_through)):
        said += f", not counting what went straight to --rw {text.some(through, 3)}"
    return said
