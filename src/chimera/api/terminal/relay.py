"""Joins the user's terminal to a guest's pty, and separates the two while the user is asked."""

import fcntl
import os
import select
import termios
import tty
from contextlib import suppress
from typing import Any

from chimera.api.terminal import prompt
from chimera.linux.loop import Loop
from chimera.supervisor.asking import Denial

_CHUNK = 65536
_MAX_DRAINED = 16
_POLL_INTERVAL = 0.2


class PtyRelay:
    """Copies bytes both ways, and holds the terminal in raw mode while in the foreground."""

    def __init__(self, loop: Loop, master: int, slave: int, numbers: list[int]) -> None:
        """`numbers` are the guest's descriptors that stand for the terminal."""
        self._loop, self._master, self._slave = loop, master, slave
        self._terminal = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
        self.is_used = bool(numbers)
        self.saw_interrupt = False
        # In a pipeline a neighbour may need the terminal, which then keeps its modes.
        self._takes_over = {0, 1} <= set(numbers)
        self._reads = 0 in numbers
        self._modes: list[Any] | None = None
        self._typed = b""
        self._is_listening = False
        modes = termios.tcgetattr(self._terminal)
        if not self._takes_over:
            modes[tty.LFLAG] &= ~termios.ECHO
            modes[tty.OFLAG] &= ~termios.OPOST
        termios.tcsetattr(slave, termios.TCSANOW, modes)
        os.set_blocking(master, False)
        self._resize()

    def begin(self) -> None:
        self._loop.watch(self._master, self._master_ready)
        self._keep_adjusting()

    def _keep_adjusting(self) -> None:
        """`fg` tells nothing to a job that was running."""
        self.adjust()
        self._loop.after(_POLL_INTERVAL, self._keep_adjusting)

    def _in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._terminal) == os.getpgrp()
        except OSError:
            return False

    def _resize(self) -> None:
        with suppress(OSError):  # The terminal has gone, and SIGHUP is on its way.
            size = fcntl.ioctl(self._terminal, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, size)

    def adjust(self) -> None:
        self._resize()
        wanted = self._reads and self._in_foreground()
        if wanted and self._takes_over and self._modes is None:
            self._modes = termios.tcgetattr(self._terminal)
            tty.setraw(self._terminal, termios.TCSANOW)
        self._listen(wanted and not self._typed)

    def _listen(self, wanted: bool) -> None:
        if wanted and not self._is_listening:
            self._loop.watch(self._terminal, self._terminal_ready)
        elif not wanted:
            self._loop.unwatch(self._terminal)
        self._is_listening = wanted

    def release_terminal(self) -> None:
        """Show what the guest has written so far, and give the terminal its modes back."""
        for _ in range(_MAX_DRAINED):
            if not self._show():
                break
        self._listen(False)
        modes, self._modes = self._modes, None
        if modes and self._in_foreground():
            termios.tcsetattr(self._terminal, termios.TCSADRAIN, modes)

    def _terminal_ready(self, _: int) -> None:
        if not self._in_foreground():
            self._listen(False)
            return
        try:
            typed = os.read(self._terminal, _CHUNK)
        except BlockingIOError:
            return
        except OSError:
            self._reads = False
            self._listen(False)
            return
        keys = termios.tcgetattr(self._slave)[tty.CC]
        self.saw_interrupt |= keys[termios.VINTR] in typed
        self._typed += typed or keys[termios.VEOF]
        self._type()

    def _type(self) -> None:
        with suppress(BlockingIOError):
            self._typed = self._typed[os.write(self._master, self._typed) :]
        events = select.POLLIN | (select.POLLOUT if self._typed else 0)
        self._loop.watch(self._master, self._master_ready, events)
        self._listen(not self._typed)

    def _master_ready(self, events: int) -> None:
        if events & select.POLLOUT:
            self._type()
        self._show()

    def _show(self) -> bool:
        try:
            output = os.read(self._master, _CHUNK)
        except OSError:
            return False
        prompt.write_all(self._terminal, output)
        return bool(output)

    def ask(self, denial: Denial, sandbox: int) -> str:
        """Nothing passes either way meanwhile. `sandbox` becomes readable if it is too late."""
        self.release_terminal()
        try:
            return prompt.ask(self._terminal, denial, sandbox)
        finally:
            self.adjust()

    def close(self) -> None:
        self.release_terminal()
        for fd in (self._master, self._slave, self._terminal):
            os.close(fd)
