"""`chimera exec`: a command in a sandbox that is running."""

from __future__ import annotations

import os

from chimera.api.attach import AttachedCommand
from chimera.cli.commands import run
from chimera.control.client import ControlClient
from chimera.errors import UsageError
from chimera.linux import host
from chimera.policy import options
from chimera.policy.options import Option
from chimera.workspace.store import Store

_OPTIONS = (
    Option("cwd", "DIR", "start in DIR, not in the current directory", short="-C"),
    *(option for option in options.OPTIONS if option.name in ("env", "timeout")),
)
_USAGE = """\
usage: chimera exec [OPTIONS] ID [--] [COMMAND [ARG...]]

Run COMMAND, or your shell, in a running sandbox, with this process's descriptors and variables.
"""
_EXAMPLES = """
examples:
  chimera exec 1a2b3c4d make test
  chimera exec --timeout 60 -C src 1a2b3c4d pytest"""


def main(arguments: list[str]) -> int:
    given, rest = run.parse(arguments, "exec", _OPTIONS)
    later, words = run.parse(rest[1:], "exec", _OPTIONS)
    if "help" in given or "help" in later:
        print(_USAGE + run.describe(_OPTIONS) + _EXAMPLES)
        return 0
    if not rest:
        raise UsageError("exec needs a sandbox's ID; `chimera ps` lists them")
    given = {**given, **later, "env": given.get("env", []) + later.get("env", [])}
    if given.get("cwd") == "":
        raise UsageError("--cwd got an empty path; is a shell variable unset?")
    cwd = (
        os.path.realpath(os.fsencode(given.pop("cwd")))
        if "cwd" in given
        else host.working_directory()
    )
    policy = options.parse(given, cwd, host.home()).policy
    command = run.command_of(words, cwd)._replace(timeout=policy.timeout)
    with Store().open(rest[0]) as workspace:
        more = [(b"pass", entry) for entry in policy.env]
        outcome = AttachedCommand(lambda: ControlClient(workspace), command, more).run()
    return run.conclude(None, outcome, words)
