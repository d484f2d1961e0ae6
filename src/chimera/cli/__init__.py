"""The `chimera` command. Each subcommand's code is imported only when it is the one asked for."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

import chimera
from chimera import errors, text
from chimera.cli.terminal import console

HELP = """\
Run any command on this machine, and keep what it writes in a workspace.

usage: chimera run [OPTIONS] [--] [COMMAND [ARG...]]
       chimera workspace list | diff | review | apply | undo | sync | checkpoint | rollback
       chimera workspace branch | rm | restore | prune | export | import | push | pull
       chimera serve [-d] [OPTIONS]
       chimera exec [OPTIONS] ID [--] [COMMAND [ARG...]]
       chimera ps | stop ID | events ID | policy show|deny|allow|reset ID
       chimera trace [-e FILTER] [-o FILE] [-c] [OPTIONS] [--] COMMAND [ARG...]
       chimera mcp [OPTIONS]
       chimera gateway [--port N] [OPTIONS]
       chimera guard serve | status | watch CGROUP
       chimera doctor | completion bash|zsh|fish

examples:
  chimera run bash                  a shell in which nothing touches your files
  chimera workspace diff ID         what it changed
  chimera workspace apply ID        take those changes to the host

Every command takes --help."""

FAILURE, USAGE, RUN_FAILURE, INTERRUPTED, BROKEN_PIPE = 1, 2, 125, 130, 141

COMMANDS = {
    **{name: name for name in ("run", "serve", "exec", "trace", "workspace", "doctor")},
    **{name: name for name in ("gateway", "mcp", "guard", "completion")},
    **{"ps": "ps.ps", "stop": "ps.stop", "events": "events", "policy": "policy"},
}
_BUILT_IN = ("cd", "source", ".", "export")


def _dispatch(name: str, arguments: list[str]) -> int:
    if name in COMMANDS:
        module, _, function = COMMANDS[name].partition(".")
        found = __import__(f"chimera.cli.commands.{module}", fromlist=[module])
        return int(getattr(found, function or "main")(arguments))
    if name == "help" and arguments[:1] and arguments[0] in COMMANDS:
        return _dispatch(arguments[0], [*arguments[1:2] * (arguments[0] == "workspace"), "--help"])
    if name in ("-h", "--help", "help"):
        print(HELP)
        return 0
    if name == "__complete":
        from chimera.cli.commands import completion

        return completion.reply(arguments)
    if name == "--version":
        print(f"chimera {chimera.__version__}")
        return 0
    raise errors.UsageError(f"there is no command {text.quote(name)}; {_instead_of(name)}")


def _instead_of(name: str) -> str:
    import difflib
    import shutil

    from chimera.cli.commands import workspace

    if name in workspace.COMMANDS:
        return f"try `chimera workspace {name}`"
    if shutil.which(name):
        return f"to run that program, use `chimera run {text.quote(name)}`"
    near = difflib.get_close_matches(name, COMMANDS, 1)
    return f"did you mean {near[0]}?" if near else "`chimera --help` lists them"


def _shell_hint(program: str) -> str:
    """For a line that only a shell could run, given where a program's name goes."""
    first, *more = program.split() or [""]
    if "=" in first and not more:
        return "; to set a variable, use --env NAME=VALUE"
    if (more and "/" not in first) or program in _BUILT_IN:
        return "; a shell's command goes after `sh -c`, in quotes"
    return ""


def _status(arguments: list[str]) -> int:
    if not arguments:
        print(HELP, file=sys.stderr)
        return USAGE
    failure = RUN_FAILURE if arguments[0] in ("run", "trace", "serve", "exec") else FAILURE
    try:
        status = _dispatch(arguments[0], arguments[1:])
        sys.stdout.flush()
        return status
    except errors.StartError as error:
        is_missing = isinstance(error, errors.ProgramNotFoundError)
        console.say(str(error) + (_shell_hint(error.filename or "") if is_missing else ""))
        return 127 if isinstance(error, FileNotFoundError) else 126
    except errors.ChimeraError as error:
        console.say(str(error))
        return USAGE if isinstance(error, errors.UsageError) and failure == FAILURE else failure
    except BrokenPipeError:
        return BROKEN_PIPE
    except OSError as error:
        console.say(errors.explain(error, "go on"))
        return failure
    except KeyboardInterrupt:
        console.say("interrupted")
        return INTERRUPTED


def main() -> NoReturn:
    console.prepare()
    status = _status(sys.argv[1:])
    if sys.argv[1:2] == ["run"] and status != RUN_FAILURE:
        from chimera.api import expiry

        expiry.expire_trash_in_background()
    # Tearing the interpreter down would take as long as a short run, and nothing depends on it.
    os._exit(status)
