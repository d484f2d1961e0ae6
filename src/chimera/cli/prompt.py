"""Asks the user about a denial, on a terminal that no guest can reach meanwhile."""

from __future__ import annotations

import os
import select
import termios
import time
import tty

from chimera import text
from chimera.supervisor import asking

_KEYS = {b"o": asking.ONCE, b"n": asking.NO, b"a": asking.ALWAYS, b"k": asking.KILL}
_ALSO_NO = (b"\r", b"\n", b"\x03", b"\x04")
# Ends an escape sequence that the guest left open, and undoes hidden text and other glyphs.
_PLAIN = b"\x18\x1b\\\x1b[0m\x0f\x1b(B\x1b[?7h\r\n\x1b[2K"
# A guest can make a terminal send text, by asking it something. That, and keys that were meant
# for the guest, come within this many seconds, and count for nothing.
_SETTLING = 0.4
_LONGEST_UNREST = 5


def write_all(terminal: int, output: bytes) -> None:
    while output:
        try:
            output = output[os.write(terminal, output) :]
        except BlockingIOError:
            select.select([], [terminal], [])
        except OSError:
            return  # The terminal has gone, and SIGHUP is on its way.


def ask(terminal: int, denial: asking.Denial, cancel: int) -> str:
    """No, if this process is in the background, or if `cancel` becomes readable."""
    try:
        if os.tcgetpgrp(terminal) != os.getpgrp():
            return asking.NO
        modes = termios.tcgetattr(terminal)
        tty.setraw(terminal, termios.TCSANOW)
        try:
            return _put(terminal, denial, cancel)
        finally:
            termios.tcsetattr(terminal, termios.TCSADRAIN, modes)
    except (OSError, termios.error):
        return asking.NO


def _put(terminal: int, denial: asking.Denial, cancel: int) -> str:
    who = text.quote(denial.program) if denial.program else "a guest"
    what = f"the system call {denial.subject}" if denial.kind == "call" else denial.subject
    write_all(terminal, _PLAIN + text.escape(f"chimera: {who} wants {what}.").encode())
    answer = asking.NO
    if _settles(terminal):
        write_all(terminal, b" Allow it? [o]nce, [n]o, [a]lways, [k]ill: ")
        answer = _read_answer(terminal, cancel)
    write_all(terminal, answer.encode() + b"\r\n")
    return answer


def _settles(terminal: int) -> bool:
    deadline = time.monotonic() + _LONGEST_UNREST
    while select.select([terminal], [], [], _SETTLING)[0]:
        if not os.read(terminal, 4096) or time.monotonic() > deadline:
            return False
    return True


def _read_answer(terminal: int, cancel: int) -> str:
    while select.select([terminal, cancel], [], [])[0] == [terminal]:
        typed = os.read(terminal, 4096)
        if not typed or typed in _ALSO_NO:
            break
        # One key, by itself: a terminal's own replies are longer.
        if typed.rstrip(b"\r\n").lower() in _KEYS:
            return _KEYS[typed[:1].lower()]
    return asking.NO
