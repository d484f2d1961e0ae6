"""Chimera's own use of standard error: messages, questions and the progress line."""

import os
import sys
import time
from collections.abc import Iterable

from chimera.api import Reporter

_CLEAR_LINE = "\r\x1b[K"
_QUIET_FOR = 0.5
_REDRAW_EVERY = 0.1


def prepare() -> None:
    """Fill closed standard streams, so that no private file takes their numbers."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def write_line(line: str) -> None:
    PROGRESS.end()
    _write(line + "\n")


def say(message: str) -> None:
    write_line(f"chimera: {message}")


def say_each(messages: Iterable[str]) -> None:
    for message in messages:
        say(message)


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def ask(question: str) -> bool:
    """Whether the user answers yes. Only call it if `can_ask`."""
    import termios

    termios.tcflush(0, termios.TCIFLUSH)  # A guest may have left an answer waiting.
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


def _write(words: str) -> None:
    try:
        sys.stderr.write(words)
        sys.stderr.flush()
    except OSError:
        pass  # The terminal has gone. The work still has to be finished.


class _ConsoleReporter(Reporter):
    """Its progress line appears on a terminal once the work has taken a while."""

    def __init__(self) -> None:
        self._doing, self._total, self._done = "", 0, 0
        self._next: float | None = None
        self._shown = False

    def warn(self, message: str) -> None:
        say(message)

    def begin(self, doing: str, total: int = 0) -> None:
        self._doing, self._total, self._done = doing, total, 0
        if self._next is None:
            self._next = time.monotonic() + _QUIET_FOR if os.isatty(2) else float("inf")
        if self._shown:
            self._draw()

    def tick(self) -> None:
        self._done += 1
        if self._next is not None and time.monotonic() >= self._next:
            self._draw()

    def _draw(self) -> None:
        counted = f" {self._done:,}" if self._done else ""
        counted += f" of {self._total:,}" if 0 < self._done <= self._total else ""
        _write(f"{_CLEAR_LINE}chimera: {self._doing}{counted}")
        self._shown = True
        self._next = time.monotonic() + _REDRAW_EVERY

    def end(self) -> None:
        if self._shown:
            _write(_CLEAR_LINE)
        self._shown, self._next = False, None


PROGRESS = _ConsoleReporter()
