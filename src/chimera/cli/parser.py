"""argparse, with Chimera's one-line errors."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import NoReturn

from chimera import text
from chimera.errors import UsageError

Handler = Callable[[argparse.Namespace], int]

DESCRIBE = ["--help"]
"""Given this very list, a command raises `Described` and does nothing."""


class Described(Exception):
    def __init__(self, parser: Parser) -> None:
        self.parser = parser


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, example: str = "") -> None:
        epilog = "examples:\n" + "\n".join(f"  {line}" for line in example.splitlines())
        super().__init__(
            prog=prog,
            description=description,
            epilog=epilog if example else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self._valued: set[str] = set()

    def error(self, message: str) -> NoReturn:
        message = message.replace("\0", "")
        raise UsageError(f"{text.escape(message)}; see `{self.prog} --help`")

    def switch(self, flag: str, about: str) -> None:
        self.add_argument(flag, action="store_true", help=about)

    def optional_value(self, flag: str, name: str, about: str) -> None:
        """`--flag[=NAME]`. Alone it gives the empty string, and never takes the next word."""
        self.add_argument(flag, metavar=name, nargs="?", const="", help=about)
        self._valued.add(flag)

    def workspace(self) -> None:
        self.add_argument("id", metavar="ID", help="an id, a unique prefix of one, or a name")

    def places(self) -> None:
        self.add_argument(
            "paths", metavar="PATH", nargs="*", default=[], help="only what is at or below PATH"
        )

    def read(self, arguments: list[str]) -> argparse.Namespace | None:
        """None if help was asked for. Options may stand anywhere, until `--`."""
        if arguments is DESCRIBE:
            raise Described(self)
        end = arguments.index("--") if "--" in arguments else len(arguments)
        # parse_intermixed_args loses `--`. No argument can hold a NUL, so that marks what follows.
        options = [word + "=" if word in self._valued else word for word in arguments[:end]]
        marked = [*options, *("\0" + word for word in arguments[end + 1 :])]
        try:
            given = self.parse_intermixed_args(marked)
        except SystemExit:
            return None
        for name, value in vars(given).items():
            if isinstance(value, str):
                setattr(given, name, value.removeprefix("\0"))
            elif isinstance(value, list):
                setattr(given, name, [word.removeprefix("\0") for word in value])
        return given
