"""`chimera completion`, and the answers that its scripts ask for at each Tab.

A script runs `chimera __complete WORD...`, where the last word is the one being typed. The first
line of the answer is one of these, and a candidate follows on each line, as `WORD<tab>ABOUT`:

    words        only the candidates
    files        those and the names of files
    folders      the names of directories
    command N    from word N on, counting from 0, this is another program's command line

After `--flag=`, a candidate is the value alone. Users keep copies of the scripts, so this stays.
"""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from chimera import api, text
from chimera.cli import commands
from chimera.cli.parser import Handler, Parser, help_of, metavar
from chimera.errors import ChimeraError

_SHELLS = ("bash", "zsh", "fish")
_NEED_A_SANDBOX = ("chimera exec", "chimera stop")
_MAX_ABOUT = 100


class Answer(NamedTuple):
    """The reply to a script: its mode, and the candidates with a line about each."""

    mode: str
    candidates: Mapping[str, str] = MappingProxyType({})


def declare_completion(parser: Parser) -> Handler:
    parser.add_argument("shell", metavar="SHELL", choices=_SHELLS, help=", ".join(_SHELLS))
    return _print_script


def _print_script(args: argparse.Namespace) -> int:
    print((Path(__file__).parents[1] / "shell" / f"completion.{args.shell}").read_text(), end="")
    return 0


def reply(words: list[str]) -> int:
    try:
        mode, candidates = answer(words or [""])
    except (ChimeraError, OSError):  # A message would land in the middle of the user's line.
        mode, candidates = Answer("words")
    print(mode)
    for word, about in candidates.items():
        if word.isprintable():
            print(f"{word}\t{text.escape(about)[:_MAX_ABOUT]}")
    return 0


def answer(words: list[str]) -> Answer:
    *before, typed = words
    path, found = commands.find(before)
    if isinstance(found, commands.CommandGroup):
        if len(path) < len(before):
            return Answer("words")
        if not typed.startswith("-"):
            return _matching(typed, {name: each.summary for name, each in found.commands.items()})
        flags = {"--help": "show this help"} | ({} if path else {"--version": ""})
        return _matching(typed, flags)

    parser, _ = commands.load(path, found)
    given = parser.scan(before[len(path) :])
    operands = given.operands
    if given.unfinished:
        return _values(parser, parser.flags[given.unfinished], typed, operands)
    if given.takes_flags and typed.startswith("-"):
        return _flags(parser, typed)
    if (operand := _next_operand(parser, len(operands))) is None:
        return _flags(parser, typed) if given.takes_flags and not typed else Answer("words")
    if parser.command_at is not None and len(operands) >= parser.command_at:
        return Answer(f"command {len(before) - len(operands) + parser.command_at}")
    return _values(parser, operand, typed, operands)


def _next_operand(parser: Parser, count: int) -> argparse.Action | None:
    declared = parser.operands
    if count < len(declared):
        return declared[count]
    return declared[-1] if declared and declared[-1].nargs in ("*", "+") else None


def _matching(typed: str, candidates: Mapping[str, str], mode: str = "words") -> Answer:
    return Answer(
        mode, {word: about for word, about in candidates.items() if word.startswith(typed)}
    )


def _flags(parser: Parser, typed: str) -> Answer:
    flag, equals, rest = typed.partition("=")
    if not equals:
        return _matching(typed, {word: help_of(action) for word, action in parser.flags.items()})
    if flag not in parser.flags or parser.flags[flag].nargs == 0:
        return Answer("words")
    return _values(parser, parser.flags[flag], rest, [])


def _values(parser: Parser, action: argparse.Action, typed: str, operands: list[str]) -> Answer:
    label = metavar(action)
    if label == "ID":
        if action.dest == "trashed":
            found = api.trashed_names()
        else:
            found = api.workspace_names(running=parser.prog in _NEED_A_SANDBOX)
        return _matching(
            typed, {word: about for word, about in found.items() if word not in operands}
        )
    if label == "DIR":
        return Answer("folders")
    is_file = any(word in label for word in ("PATH", "FILE", "SRC"))
    if action.dest == "profile":
        is_file = "/" in typed or typed.startswith((".", "~"))
    names = _names(parser, action, typed, operands)
    return _matching(typed, dict.fromkeys(names, ""), "files" if is_file else "words")


def _names(parser: Parser, action: argparse.Action, typed: str, operands: list[str]) -> list[str]:
    name = action.dest
    choices = {option.name: option.kind.choices for option in parser.sandbox}
    if known := action.choices or choices.get(name):
        return list(known)
    if name in ("env", "secret"):
        return sorted(os.environ)
    if name == "profile":
        return api.profile_names()
    if name == "checkpoint" and operands:
        return api.checkpoint_names(operands[0])
    earlier = typed[: typed.rfind(",") + 1]
    if name == "kind":
        return [earlier + kind for kind in api.EVENT_KINDS]
    if name.endswith("_syscall"):
        return [earlier + call for call in api.syscall_names()]
    if action.metavar == "CALLS":
        return [earlier + call for call in (*api.CALL_CLASSES, *api.syscall_names())]
    return []
