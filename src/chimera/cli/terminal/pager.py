"""Listings on standard output: with colour and a pager on a terminal, plain elsewhere."""

import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Self

from chimera import text
from chimera.cli.terminal import console

_STYLES = {"A": "32", "M": "33", "D": "31", "!": "1;35", "title": "1", "hunk": "36"}


def is_terminal() -> bool:
    return sys.stdout.isatty()


def utf8(name: str) -> str:
    """A path or word from the API, read as UTF-8, so that a listing is the same in any locale."""
    return name if name.isascii() else text.decode(os.fsencode(name))


def styled(patch: Iterable[bytes]) -> Iterator[tuple[str, str]]:
    """The lines of one file's patch, each after its style, and unable to drive the terminal."""
    style = "title"  # until the first hunk
    for line in patch:
        if line.startswith(b"@@ "):
            style = "hunk"
        elif style != "title":
            style = {b"+": "A", b"-": "D"}.get(line[:1], "")
        yield style, text.escape(text.decode(line.removesuffix(b"\n")), keep="\t")


class Pager:
    """On a terminal, output is gathered first, so that no workspace is locked while it is read."""

    def __init__(self, *, paged: bool = True) -> None:
        terminal = is_terminal()
        self._coloured = (
            terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )
        self._spool = io.BytesIO() if terminal and paged else None
        self._out, self._encoding = self._spool or sys.stdout.buffer, sys.stdout.encoding
        self._lines = 0

    def __enter__(self) -> Self:
        console.PROGRESS.end()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        console.PROGRESS.end()
        if self._spool and failure is None and not self._page(self._spool.getvalue()):
            sys.stdout.buffer.write(self._spool.getvalue())
        sys.stdout.flush()

    def _page(self, content: bytes) -> bool:
        import shutil
        import signal
        import subprocess

        pager = os.environ.get("CHIMERA_PAGER", os.environ.get("PAGER", "less"))
        fits = self._lines < shutil.get_terminal_size().lines
        if fits or not pager.strip() or (pager == "less" and not shutil.which(pager)):
            return False
        handler = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the pager's
        try:
            environment = {"LESS": "FRX", **os.environ}
            status = subprocess.run(pager, shell=True, input=content, env=environment).returncode
        finally:
            signal.signal(signal.SIGINT, handler)
        return status not in (126, 127)

    def line(self, words: str, style: str = "") -> None:
        if self._coloured and style in _STYLES:
            words = f"\x1b[{_STYLES[style]}m{words}\x1b[m"
        self._out.write(words.encode(self._encoding, "backslashreplace") + b"\n")
        self._lines += 1

    def raw(self, lines: Iterable[bytes]) -> None:
        self._out.writelines(lines)

    def json(self, items: Iterable[object]) -> None:
        """An array with one item a line."""
        encode = json.JSONEncoder().encode
        pending = None
        self.line("[")
        for item in items:
            if pending:
                self.line(f"  {pending},")
            pending = encode(item)
        self.line(f"  {pending}\n]" if pending else "]")
