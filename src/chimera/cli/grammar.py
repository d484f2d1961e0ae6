"""What each command takes, as its own option table or parser declares it."""

from __future__ import annotations

import argparse
import importlib
from typing import NamedTuple

from chimera import cli
from chimera.cli import commands
from chimera.cli import parser as parsing
from chimera.policy import options

COMMAND = "COMMAND"


class Value(NamedTuple):
    label: str
    """What help calls it."""
    name: str = ""
    choices: tuple[str, ...] = ()
    repeats: bool = False


class Flag(NamedTuple):
    about: str
    value: Value | None


class Grammar(NamedTuple):
    flags: dict[str, Flag]
    positionals: list[Value]


_HELP = {"--help": Flag("show the options and some examples", None)}


def subcommands(path: tuple[str, ...]) -> dict[str, str]:
    """The commands below `path`, each with a line about it if it has one."""
    found = commands.find(list(path))[1]
    below = found.commands if isinstance(found, commands.CommandGroup) else {}
    return {name: each.summary for name, each in below.items()}


def of(path: tuple[str, ...]) -> Grammar:
    if subcommands(path):
        return Grammar(_HELP | ({} if path else {"--version": Flag("", None)}), [])
    name, _, function = cli.COMMANDS[path[0]].partition(".")
    module = importlib.import_module(f"chimera.cli.commands.{name}")
    entry = commands.find(list(path))[1]
    if isinstance(entry, commands.CommandEntry):
        if path[1:] or hasattr(module, f"declare_{path[0]}"):
            return _of_parser(commands.load(path, entry)[0])
    # A command has either a `_USAGE` and a table for `run.parse`, or a `Parser`.
    if usage := getattr(module, "_USAGE", None):
        table = vars(module).get("_OPTIONS") or vars(module).get("OPTIONS", options.OPTIONS)
        return _of_table(table, usage)
    try:
        getattr(module, function or "main")(parsing.DESCRIBE)
    except parsing.Described as described:
        return _of_parser(described.parser)
    raise AssertionError(f"{path[0]} has no grammar")


def _of_table(table: tuple[options.Option, ...], usage: str) -> Grammar:
    flags = {
        flag: Flag(option.help, Value(option.value, option.name) if option.value else None)
        for option in table
        for flag in filter(None, (option.flag, option.short))
    }
    operands = usage.partition("\n")[0].partition("[OPTIONS]")[2].replace("[", " ").split()
    return Grammar(_HELP | flags, [Value(word) for word in operands if word in ("ID", COMMAND)])


def _of_parser(parser: argparse.ArgumentParser) -> Grammar:
    flags, positionals = {}, []
    for action in parser._actions:
        if action.dest == "help":
            continue
        label = str(action.metavar or action.dest.upper())
        choices = tuple(map(str, action.choices or ()))
        value = Value(label, action.dest, choices, action.nargs in ("*", "+"))
        for flag in action.option_strings:
            flags[flag] = Flag(action.help or "", None if action.nargs == 0 else value)
        positionals += [] if action.option_strings else [value]
    return Grammar(_HELP | flags, positionals)
