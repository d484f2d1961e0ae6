"""Makes a command behave, on the caller's terminal, as if the caller had started it.

The command gets the real terminal, but a process group of its own: in the caller's group,
kill(0) would reach host processes. If both its input and output are the terminal, it is put in
the foreground at once. In a pipeline that waits until it first touches the terminal, since a
neighbour such as a pager may need it. What the terminal sends to either group is passed on to
the other, and when the command stops, so does the caller.
"""

import os
import signal
import termios
import time
from collections.abc import Mapping
from signal import SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU
from typing import Any

from chimera.engines.protocol import GuestProcess, ProcessListener
from chimera.linux import host
from chimera.linux.loop import Loop, Timer

_WANTS_TERMINAL = (SIGTTIN, SIGTTOU)
_FORWARDED = (
    *(SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGCONT, *_WANTS_TERMINAL),
    *(signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH),
)


class JobControl(ProcessListener):
    """Passes signals and the terminal between this process and its one command."""

    def __init__(self, loop: Loop, fds: Mapping[int, int]) -> None:
        self._loop, self._owns_signals = loop, False
        self._process: GuestProcess | None = None
        self._is_closed = False
        self._early: list[int] = []
        self._handlers: dict[int, Any] = {}
        self._asked_to_stop = False
        self._second_look: Timer | None = None
        self.interrupted = False
        """Whether the user typed Ctrl-C."""
        try:
            self.terminal: int | None = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            self.terminal = None
        self._modes = termios.tcgetattr(self.terminal or 0) if self._in_foreground() else None
        self._wants_terminal = all(host.is_own_terminal(fds.get(number, -1)) for number in (0, 1))
        self.holds_terminal = self._wants_terminal and self._in_foreground()

    def catch_signals(self) -> None:
        """For a process that exists only for the command. Signals wait until that has started."""
        self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._owns_signals = True
        signal.set_wakeup_fd(self._wake[1], warn_on_full_buffer=False)
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self._handlers[number] = signal.signal(number, lambda *_: None)
        self._loop.watch(self._wake[0], self._take_signals)

    def _take_signals(self, _: int = 0, *, but: int = 0) -> None:
        try:
            numbers = os.read(self._wake[0], 256)
        except BlockingIOError:
            return
        for number in numbers.replace(bytes([but]), b""):
            if self._process:
                self._forward(number)
            else:
                self._early.append(number)

    def _forward(self, number: int) -> None:
        if number in _WANTS_TERMINAL and self.holds_terminal:  # a neighbour in the pipeline does
            self._take_terminal()
            self._wants_terminal = False
            self._signal_own_group(SIGCONT)
        elif number == SIGCONT:
            self._resume()
        else:
            stops = number in (SIGTSTP, *_WANTS_TERMINAL)
            self._asked_to_stop |= stops
            self.interrupted |= number == SIGINT and self._in_foreground()
            self._signal(SIGTSTP if stops else number)

    def started(self, process: GuestProcess) -> None:
        self._process = process
        for number in self._early:
            self._forward(number)

    def _signal(self, number: int) -> None:
        if self._process:
            self._process.signal(number)

    def terminal_signalled(self, number: int) -> None:
        """The terminal sent this to the command's group."""
        if number in _WANTS_TERMINAL and self._in_foreground():
            self._wants_terminal = True
            self._resume()
        elif number in (SIGINT, SIGQUIT, SIGHUP):
            self.interrupted |= number == SIGINT
            self._signal_own_group(number)

    def stopped(self, number: int) -> None:
        self._loop.cancel(self._second_look)
        if number in _WANTS_TERMINAL and self.terminal is not None:
            self._wants_terminal = True
            if not (self._in_foreground() or self.holds_terminal):
                self._suspend(number)
            if self._in_foreground():
                self._resume()
            elif self.holds_terminal:
                # It has most likely been resumed. Doing so again could undo a Ctrl-Z.
                self._second_look = self._loop.after(0.2, self._resume_if_stopped)
            else:  # Nobody may be able to stop us, so don't spin.
                self._loop.after(0.1, self._resume)
        elif self.holds_terminal or self._asked_to_stop:
            self._suspend(SIGTSTP)
            self._resume()

    def _resume_if_stopped(self) -> None:
        if self._process and self._process.is_stopped():
            self._resume()

    def _suspend(self, number: int) -> None:
        """Returns when the shell lets this job go on."""
        whole_group = not self._asked_to_stop
        self._asked_to_stop = False
        if self.holds_terminal:
            self._take_terminal()
        handler = signal.signal(number, signal.SIG_DFL) if number in self._handlers else None
        os.kill(0 if whole_group else os.getpid(), number)
        if handler:
            signal.signal(number, handler)
        if self._owns_signals:
            # The caller resumes the command. Doing so again later could undo the next Ctrl-Z.
            self._take_signals(but=SIGCONT)
        else:
            time.sleep(0.05)  # Another thread may be the one that takes the signal.

    def _resume(self) -> None:
        if self._process and self._wants_terminal and self._in_foreground():
            self.holds_terminal = self._process.move_to_foreground(self.terminal or 0)
        self._signal(SIGCONT)

    def _signal_own_group(self, number: int) -> None:
        handler = signal.signal(number, signal.SIG_IGN) if number in self._handlers else None
        os.killpg(0, number)
        if handler:
            signal.signal(number, handler)

    def _foreground(self) -> int:
        try:
            return -1 if self.terminal is None else os.tcgetpgrp(self.terminal)
        except OSError:
            return -1

    def _in_foreground(self) -> bool:
        return self._foreground() == os.getpgrp()

    def _take_terminal(self) -> None:
        self.holds_terminal = False
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTTOU])
        try:
            os.tcsetpgrp(self.terminal or 0, os.getpgrp())
        except OSError:
            pass
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self, *, killed: bool) -> None:
        """Call when every guest has gone. A killed one had no chance to tidy the terminal."""
        if self._is_closed:
            return
        self._is_closed = True
        if self.terminal is not None:
            if _has_ended(self._foreground()):
                self._take_terminal()
            if killed and self._modes and self._wants_terminal and self._in_foreground():
                termios.tcsetattr(self.terminal, termios.TCSANOW, self._modes)
            os.close(self.terminal)
        if self._owns_signals:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(-1)
            self._loop.unwatch(self._wake[0])
            for fd in self._wake:
                os.close(fd)


def _has_ended(group: int) -> bool:
    try:
        if group > 0:
            os.killpg(group, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
