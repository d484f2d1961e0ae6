"""`chimera completion`, and the answers that its scripts ask for at each Tab.

A script runs `chimera __complete WORD...`, where the last word is the one being typed. The first
line of the answer is one of these, and a candidate follows on each line, as `WORD<tab>ABOUT`:

    words        only the candidates
    files        those and the names of files
    directories      the names of directories
    command N    from word N on, counting from 0, this is another program's command line

After `--flag=`, a candidate is the value alone. Users keep copies of the scripts, so this stays.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from chimera import events, text
from chimera.cli import grammar
from chimera.cli.grammar import Value
from chimera.cli.parser import Handler, Parser
from chimera.errors import ChimeraError
from chimera.linux import host
from chimera.policy import options
from chimera.workspace import store

_SHELLS = ("bash", "zsh", "fish")
_NEED_A_SANDBOX = ("exec", "stop")
_LONGEST_ABOUT = 100


class Answer(NamedTuple):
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
            print(f"{word}\t{text.escape(about)[:_LONGEST_ABOUT]}")
    return 0


def answer(words: list[str]) -> Answer:
    *before, typed = words
    path: tuple[str, ...] = ()
    while (below := grammar.subcommands(path)) and len(path) < len(before):
        if before[len(path)] not in below:
            return Answer("words")
        path += (before[len(path)],)
    if below and not typed.startswith("-"):
        return _matching(Answer("words", below), typed)
    flags, positionals = grammar.of(path)
    operands: list[str] = []
    due: Value | None = None
    takes_flags = True

    def next_operand() -> Value | None:
        if len(operands) < len(positionals):
            return positionals[len(operands)]
        return positionals[-1] if positionals and positionals[-1].repeats else None

    for index, word in enumerate(words[len(path) :], len(path)):
        is_typed = index == len(before)
        if due is None and takes_flags and word.startswith("-"):
            if is_typed:
                return _flag(flags, typed, path)
            takes_flags = word != "--"
            due = flags[word].value if word in flags else None
            continue
        value, is_operand, due = due or next_operand(), due is None, None
        if value and is_operand and value.label == grammar.COMMAND:
            return Answer(f"command {index}")
        if is_typed and value:
            return _matching(_values(value, typed, path, operands), typed)
        operands += [word] * is_operand
    return _flag(flags, typed, path) if takes_flags and not typed else Answer("words")


def _matching(found: Answer, typed: str) -> Answer:
    kept = {word: about for word, about in found.candidates.items() if word.startswith(typed)}
    return Answer(found.mode, kept)


def _flag(flags: dict[str, grammar.Flag], typed: str, path: tuple[str, ...]) -> Answer:
    name, equals, rest = typed.partition("=")
    if not equals:
        return _matching(Answer("words", {word: flag.about for word, flag in flags.items()}), typed)
    value = flags[name].value if name in flags else None
    return _matching(_values(value, rest, path, []), rest) if value else Answer("words")


def _values(value: Value, typed: str, path: tuple[str, ...], operands: list[str]) -> Answer:
    label = value.label
    if label == "ID":
        is_running = path[0] in _NEED_A_SANDBOX
        found = _trashed() if value.name == "trashed" else _workspaces(running=is_running)
        return Answer("words", {word: about for word, about in found if word not in operands})
    if label == "DIR":
        return Answer("folders")
    is_file = any(word in label for word in ("PATH", "FILE", "SRC"))
    if value.name == "profile":
        is_file = "/" in typed or typed.startswith((".", "~"))
    names = _names(value, typed, operands)
    return Answer("files" if is_file else "words", dict.fromkeys(names, ""))


def _names(value: Value, typed: str, operands: list[str]) -> list[str]:
    if value.choices:
        return list(value.choices)
    if "|" in value.label and value.label.islower():
        return value.label.split("|")
    if value.name == "engine":
        return list(options.ENGINES)
    if value.name in ("env", "secret"):
        return sorted(os.environ)
    if value.name == "profile":
        from chimera.policy import profiles

        return profiles.names(host.home())
    if value.name == "checkpoint" and operands:
        from chimera.workspace import checkpoints

        with store.Store().open(operands[0]) as stored:
            return checkpoints.ids(stored)
    earlier = typed[: typed.rfind(",") + 1]
    if value.name == "kind":
        return [earlier + kind for kind in events.KINDS]
    if value.name.endswith("_syscall") or value.label == "CALLS":
        from chimera.linux.abi import SYSCALLS
        from chimera.tracing.selection import CLASSES

        classes = CLASSES if value.label == "CALLS" else ()
        return [earlier + name for name in (*classes, *sorted(SYSCALLS))]
    return []


def _trashed() -> Iterator[tuple[str, str]]:
    from chimera.workspace import trash

    for entry in trash.entries(store.Store()):
        its = entry.manifest()
        about = text.command_line(its.command) if its else "cannot be opened"
        yield from ((word, about) for word in (entry.id, its and its.name) if word)


def _workspaces(*, running: bool) -> Iterator[tuple[str, str]]:
    """It takes no lock, so that a Tab is in nobody's way."""
    state = store.Store()
    for workspace_id in state.ids():
        try:
            with store.WorkspaceDir(state, workspace_id) as stored:
                if running and not stored.has(store.CONTROL):
                    continue
                name, about = stored.manifest.name, text.command_line(stored.manifest.command)
        except FileNotFoundError:
            continue
        except ChimeraError:
            name, about = None, "cannot be opened"
        yield from ((word, about) for word in (workspace_id, name) if word)
