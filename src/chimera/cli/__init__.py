"""The `chimera` program: finds the command in the table, runs it, and reports its errors."""

import gc
import os
import sys
from typing import NoReturn

import chimera
from chimera import api, errors, text
from chimera.cli import commands
from chimera.cli.commands import BROKEN_PIPE, FAILURE, INTERRUPTED, RUN_FAILURE, USAGE
from chimera.cli.parser import format_examples
from chimera.cli.terminal import console

_SHELL_BUILT_INS = ("cd", "source", ".", "export")


def main() -> NoReturn:
    gc.set_threshold(20_000)  # Imports make many objects and no garbage.
    console.prepare()
    status = execute(sys.argv[1:])
    if sys.argv[1:2] == ["run"] and status != RUN_FAILURE:
        api.expire_trash_in_background()
    # Tearing the interpreter down would take as long as a short run, and nothing depends on it.
    os._exit(status)


def execute(arguments: list[str]) -> int:
    """Carry out a command line. Returns the exit status, having printed any error."""
    _, found = commands.find(arguments)
    failure = found.failure if isinstance(found, commands.CommandEntry) else FAILURE
    try:
        status = _dispatch(arguments)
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


def _dispatch(arguments: list[str]) -> int:
    match arguments:
        case []:
            print(_group_help((), commands.ROOT), file=sys.stderr)
            return USAGE
        case ["--version", *_]:
            print(f"chimera {chimera.__version__}")
            return 0
        case ["help", *topic]:
            arguments = [*commands.find(topic)[0], "--help"]
        case ["__complete", *words]:
            from chimera.cli.commands import completion

            return completion.reply(words)
    path, found = commands.find(arguments)
    rest = arguments[len(path) :]
    if isinstance(found, commands.CommandGroup):
        if rest[:1] not in (["-h"], ["--help"]):
            raise errors.UsageError(_no_such_command(path, found, rest))
        print(_group_help(path, found))
        return 0
    if path[0] == "workspace":
        gc.disable()  # These commands make many objects and hardly a cycle.
    parser, handler = commands.load(path, found)
    args = parser.parse(rest)
    if args is None:
        print(parser.format_help(), end="")
        return 0
    return handler(args)


def _group_help(path: commands.CommandPath, group: commands.CommandGroup) -> str:
    rows = "".join(f"\n  {name:12}{each.summary}" for name, each in group.commands.items())
    return (
        f"usage: {' '.join(('chimera', *path))} COMMAND ...\n\n{group.summary}\n\ncommands:{rows}"
        f"\n\n{format_examples(group.examples)}\n\nEvery command takes --help."
    )


def _no_such_command(
    path: commands.CommandPath, group: commands.CommandGroup, words: list[str]
) -> str:
    import difflib
    import shutil

    if path:
        choices = f"give one of {', '.join(group.commands)}"
        if not words:
            return f"a command is missing; {choices}"
        return f"there is no {path[-1]} command {text.quote(words[0])}; {choices}"
    name = words[0]
    if deeper := [each for each, _ in commands.walk() if each[-1:] == (name,)]:
        hint = f"try `chimera {' '.join(deeper[0])}`"
    elif shutil.which(name):
        hint = f"to run that program, use `chimera run {text.quote(name)}`"
    elif near := difflib.get_close_matches(name, group.commands, 1):
        hint = f"did you mean {near[0]}?"
    else:
        hint = "`chimera --help` lists them"
    return f"there is no command {text.quote(name)}; {hint}"


def _shell_hint(program: str) -> str:
    """For a line that only a shell could run, given where a program's name goes."""
    first, *more = program.split() or [""]
    if "=" in first and not more:
        return "; to set a variable, use --env NAME=VALUE"
    if (more and "/" not in first) or program in _SHELL_BUILT_INS:
        return "; a shell's command goes after `sh -c`, in quotes"
    return ""
