"""The parser of every command: argparse, with Chimera's rules for words and its one-line errors.

argparse reads any word with a dash as a flag, wherever it stands. Here a flag's value may start
with a dash, and the options end at `--` or at a guest's command. So `scan` first sorts the words
into options and operands, and argparse gets them in a form that it cannot misread.
"""

import argparse
import functools
import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn

from chimera import api, text
from chimera.errors import UsageError

Handler = Callable[[argparse.Namespace], int]

# No argument can hold a NUL, so one in front hides a value's dashes from argparse.
_LITERAL = "\0"
# Left to find the width itself, argparse would import shutil on every run.
_formatter = functools.partial(
    argparse.RawDescriptionHelpFormatter, max_help_position=30, width=100
)


class Words(NamedTuple):
    """A command line, sorted."""

    options: list[str]
    operands: list[str]
    takes_flags: bool
    """Whether a further word could still be a flag."""
    unfinished: str = ""
    """The last word, if it is a flag that lacks its value."""


class Parser(argparse.ArgumentParser):
    """What one command takes. Help, completion and the reference read `flags` and `operands`."""

    def __init__(self, prog: str, description: str, examples: str) -> None:
        super().__init__(
            prog,
            description=description,
            epilog=format_examples(examples),
            formatter_class=_formatter,
            add_help=False,
            allow_abbrev=False,
        )
        self.register("type", None, lambda word: word.removeprefix(_LITERAL))
        self.sandbox: list[api.Option] = []
        """The sandbox options among `flags`."""
        self.command_at: int | None = None
        """The number of operands before a guest's command, if there can be one."""
        self._instead_of_command = ""
        self.add_argument("-h", "--help", action="store_true", help="show this help")

    @property
    def flags(self) -> dict[str, argparse.Action]:
        """argparse has no public way to read back what was declared."""
        return self._option_string_actions

    @property
    def operands(self) -> list[argparse.Action]:
        return [action for action in self._actions if not action.option_strings]

    def details(self, more: str) -> None:
        """Add a paragraph to the help."""
        self.description = f"{self.description}\n\n{more}"

    def switch(self, flag: str, about: str, short: str = "") -> None:
        self.add_argument(*filter(None, (short, flag)), action="store_true", help=about)

    def optional_value(self, flag: str, name: str, about: str) -> None:
        """`--flag[=NAME]`. Alone it gives the empty string, and never takes the next word."""
        self.add_argument(flag, metavar=name, nargs="?", help=about)

    def workspace(self) -> None:
        self.add_argument("id", metavar="ID", help="an id, a unique prefix of one, or a name")

    def places(self) -> None:
        self.add_argument(
            "paths", metavar="PATH", nargs="*", default=[], help="only what is at or below PATH"
        )

    def command(self) -> None:
        """A guest's command, at which the options end."""
        self.command_at = len(self.operands)
        about = "the program and its arguments; the options end here"
        self.add_argument("command", metavar="COMMAND", nargs="*", default=[], help=about)

    def no_command(self, hint: str) -> None:
        """Refuse a guest's command, with a hint in which `{}` stands for it."""
        self.command_at, self._instead_of_command = len(self.operands), hint

    def sandbox_options(self, *, only: Collection[str] = (), without: Collection[str] = ()) -> None:
        """Those that are given end up in the namespace's `options`, by name and unchecked."""
        for title, members in api.grouped_options().items():
            group = self if only else self.add_argument_group(title)
            for option in members:
                if option.name not in without and (option.name in only or not only):
                    self._add_sandbox_option(option, group)

    def _add_sandbox_option(self, option: "api.Option", group: Any) -> None:
        settings = {"action": "store_true"}
        if value := option.kind.metavar:
            settings = {"action": "append" if option.kind.many else "store", "metavar": value}
        self.sandbox.append(option)
        group.add_argument(
            *filter(None, (option.short, option.flag)),
            dest=option.name,
            default=argparse.SUPPRESS,
            help=option.help.replace("%", "%%"),
            **settings,
        )

    def parse(self, arguments: list[str]) -> argparse.Namespace | None:
        """None if help was asked for."""
        words = self.scan(arguments)
        if "--help" in words.options:
            return None
        if words.unfinished:
            raise self._lacks_value(words.unfinished)
        if self._instead_of_command and (command := words.operands[self.command_at :]):
            hint = self._instead_of_command.replace("{}", text.command_line(command))
            raise UsageError(f"{self._name} takes no command; {hint}")
        args = self.parse_args([*words.options, *(_LITERAL + word for word in words.operands)])
        given = vars(args)
        args.options = {o.name: given.pop(o.name) for o in self.sandbox if o.name in given}
        return args

    def scan(self, arguments: list[str]) -> Words:
        """Sort the words, as far as `--help`."""
        found: list[str] = []
        operands: list[str] = []
        rest = arguments[::-1]
        while rest:
            word = rest.pop()
            if word == "--" and rest and len(operands) < (self.command_at or 0):
                operands.append(rest.pop())  # In `exec -- ID`, options may still follow the ID.
            elif word == "--":
                return Words(found, operands + rest[::-1], takes_flags=False)
            elif not self._is_flag(word):
                if len(operands) == self.command_at:
                    return Words(found, [*operands, word, *rest[::-1]], takes_flags=False)
                operands.append(word)
            elif word in ("-h", "--help"):
                return Words(["--help"], operands, takes_flags=True)
            elif word not in self.flags or self.flags[word].nargs in (0, "?"):
                found.append(self._complete_flag(word))
            elif not rest:
                return Words(found, operands, takes_flags=True, unfinished=word)
            elif rest[-1] == "--" or rest[-1] in self.flags:
                raise self._lacks_value(word)
            else:
                found.append(f"{word}={_LITERAL}{rest.pop()}")
        return Words(found, operands, takes_flags=True)

    def _is_flag(self, word: str) -> bool:
        """Where no guest's command can follow, `-1` and `-a b` are names, as in argparse."""
        if len(word) < 2 or word[0] != "-":
            return False
        is_name = word[1].isdigit() or " " in word.partition("=")[0]
        return self.command_at is not None or word[:2] in self.flags or not is_name

    def _complete_flag(self, word: str) -> str:
        """One that does not take the next word."""
        if word.startswith("--"):
            flag, is_attached, value = word.partition("=")
        else:
            flag, is_attached, value = word[:2], word[2:], word[2:].removeprefix("=")
        if flag not in self.flags:
            raise UsageError(self._unknown(flag))
        if self.flags[flag].nargs != 0:
            return f"{flag}={_LITERAL}{value}"
        if is_attached:
            raise UsageError(f"{flag} takes no value")
        return flag

    @property
    def _name(self) -> str:
        return self.prog.partition(" ")[2]

    def _lacks_value(self, flag: str) -> UsageError:
        return UsageError(f"{flag} needs a value: {flag} {metavar(self.flags[flag])}")

    def _unknown(self, flag: str) -> str:
        import difflib

        if self.sandbox and any(flag in (each.flag, each.short) for each in api.OPTIONS):
            return f"{flag} is an option of run, but not of {self._name}; see `{self.prog} --help`"
        near = difflib.get_close_matches(flag, self.flags, 1, 0.7)
        hint = f"did you mean {near[0]}?" if near else f"`{self.prog} --help` lists them"
        return f"there is no option {text.quote(flag)}; {hint}"

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{text.escape(message.replace(_LITERAL, ''))}; see `{self.prog} --help`")

    def synopsis(self) -> str:
        words = [self.prog]
        if set(self.flags) - {"-h", "--help"}:
            words.append("[OPTIONS]")
        for index, operand in enumerate(self.operands):
            forms = {"?": "[{}]", "*": "[{}...]", "+": "{}..."}
            form = forms.get(str(operand.nargs), "{}")
            if index == self.command_at:
                form = "[--] [{} [ARG...]]"
            words.append(form.format(metavar(operand)))
        return " ".join(words)

    def format_help(self) -> str:
        self.usage = self.synopsis()
        if os.isatty(1) and 60 <= (columns := os.get_terminal_size(1).columns) < 100:
            self.formatter_class = functools.partial(_formatter, width=columns)
        return super().format_help()


def metavar(action: argparse.Action) -> str:
    """What help calls the value."""
    return str(action.metavar or "|".join(action.choices or ()) or action.dest.upper())


def help_of(action: argparse.Action) -> str:
    return (action.help or "").replace("%%", "%")


def format_examples(lines: str) -> str:
    return "examples:" + "".join(f"\n  {line}" for line in lines.splitlines())
