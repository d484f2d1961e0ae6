"""Asks the user about a denial, on a terminal that no guest can reach meanwhile."""

import os
import select
import termios
import time
import tty

from chimera import text
from chimera.supervisor import asking, denials

_KEYS = {b"o": asking.ONCE, b"n": asking.NO, b"a": asking.ALWAYS, b"k": asking.KILL}
_ALSO_NO, _INTERRUPT = (b"\r", b"\n", b"\x04"), b"\x03"
_RESET = b"".join(
    (
        b"\x18\x1b\\",  # ends an escape sequence that the guest left open
        b"\x1b[?2026l",  # and an update that it has the terminal hold back
        b"\x1b[0m\x0f\x1b(B\x1b[?7h",  # no hidden text or other glyphs, and lines wrap
        b"\x1b[>0u",  # keys come as plain letters
        b"\r\n\x1b[J",  # nothing of the guest's beside or below the question
    )
)
_KEYS_AS_BEFORE = b"\x1b[<u"
# A guest can make a terminal send text, by asking it something. That, and keys that were meant
# for the guest, come within this many seconds, and count for nothing.
_SETTLING = 0.4
_KEY_GAP = 0.05
_MAX_WAIT_FOR_QUIET = 5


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
            return _prompt(terminal, denial, cancel)
        finally:
            termios.tcsetattr(terminal, termios.TCSADRAIN, modes)
    except (OSError, termios.error):
        return asking.NO


def _prompt(terminal: int, denial: asking.Denial, cancel: int) -> str:
    who = text.quote(denial.program) if denial.program else "a guest"
    what = denials.describe(denial.kind, denial.subject)
    write_all(terminal, _RESET + f"chimera: {who} wants {what}.".encode())
    answer = asking.NO
    try:
        if _until_quiet(terminal, _SETTLING) is not None:
            write_all(terminal, b" Allow it? [o]nce, [n]o, [a]lways, [k]ill: ")
            answer = _read_answer(terminal, cancel)
    finally:
        write_all(terminal, answer.encode() + _KEYS_AS_BEFORE + b"\r\n")
    return answer


def _until_quiet(terminal: int, seconds: float) -> bytes | None:
    """What comes before that long a silence. None if there is none, or the terminal has gone."""
    deadline, typed = time.monotonic() + _MAX_WAIT_FOR_QUIET, b""
    while select.select([terminal], [], [], seconds)[0]:
        more = os.read(terminal, 4096)
        if not more or time.monotonic() > deadline:
            return None
        typed += more
    return typed


def _read_answer(terminal: int, cancel: int) -> str:
    """One key, by itself: a terminal's own replies are longer, even if they come in pieces."""
    while select.select([terminal, cancel], [], [])[0] == [terminal]:
        typed = _until_quiet(terminal, _KEY_GAP)
        if typed is None or typed in _ALSO_NO or _INTERRUPT in typed:
            break
        if typed.rstrip(b"\r\n").lower() in _KEYS:
            return _KEYS[typed[:1].lower()]
        rest = _until_quiet(terminal, _SETTLING) if len(typed) > 1 or typed == b"\x1b" else b""
        if rest is None or _INTERRUPT in rest:
            break
    return asking.NO
