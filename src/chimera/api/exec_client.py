"""One command in a sandbox that is up, followed over its own connection."""

from __future__ import annotations

import os
import select
import threading
import time

from chimera.api.handle import Stay
from chimera.control import client as clients
from chimera.control import messages
from chimera.control.commands import CommandRequest, CommandResult
from chimera.errors import UsageError
from chimera.text import say

_LONGEST_POLL = 3600


def _is_spare_terminal(fd: int) -> bool:
    """A pty that the caller made for the command, and not the caller's own."""
    try:
        return os.isatty(fd) and os.tcgetpgrp(fd) < 0
    except OSError:
        return True


class ExecClient:
    """The command is killed, with its process group, if this is closed before it has ended."""

    def __init__(self, stay: Stay, command: CommandRequest, *, quiet: bool = False) -> None:
        """`quiet`: only its end is of interest."""
        self._sandbox, self._command = stay.sandbox, command
        self.pid = 0
        """Known once the program runs."""
        self.outcome: CommandResult | None = None
        self._failure: BaseException | None = None
        self._reading, self._sending = threading.Lock(), threading.Lock()
        self._is_open = True
        more = [*self._sandbox.fields, *[(b"terminal", b"0")] * _is_spare_terminal(command.fds[0])]
        more += [(b"quiet", b"1")] * quiet
        self._client = self._sandbox.connect()
        self.fd = self._client.fileno()
        try:
            clients.start(self._client, command, more)
        except BaseException:
            self._client.close()
            raise

    @property
    def is_over(self) -> bool:
        return self.outcome is not None or self._failure is not None

    def hear(self, _: int = 0) -> None:
        """Take what the sandbox has said so far."""
        try:
            while not self.is_over and (reply := self._client.receive(wait=False)):
                self.pid = self.pid or reply.number(b"pid") or 0
                outcome = clients.outcome(reply, self._command)
                if b"ended" in reply and b"restarts" not in reply:
                    self._sandbox.explain_end()
                for warning in outcome.warnings if outcome else ():
                    say(warning)
                self.outcome = outcome
        except clients.GoneError as gone:
            self._failure = gone
            try:
                self._sandbox.explain_end()
            except Exception as error:
                self._failure = error
        except Exception as error:
            self._failure = error

    def result(self) -> CommandResult:
        """Raises why the command did not start, or why nobody knows how it ended."""
        if self._failure:
            raise self._failure
        assert self.outcome
        return self.outcome

    def wait(self, timeout: float | None = None, *, for_start: bool = False) -> bool:
        """Safe from several threads. False if the time was up."""
        deadline = None if timeout is None else time.monotonic() + max(timeout, 0)
        patience = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        if not self._reading.acquire(timeout=patience):
            return self.is_over
        try:
            waiting = select.poll()
            waiting.register(self.fd, select.POLLIN)
            while True:
                self.hear()
                if self.is_over:
                    self.close()
                if self.is_over or (for_start and self.pid):
                    return True
                left = _LONGEST_POLL if deadline is None else deadline - time.monotonic()
                if left <= 0:
                    return False
                waiting.poll(min(left, _LONGEST_POLL) * 1000)
        finally:
            self._reading.release()

    def signal(self, number: int) -> None:
        if not 0 <= number <= messages.LAST_SIGNAL:
            raise UsageError(f"there is no signal {number}")
        with self._sending:
            if self._is_open:
                self._client.send(b"signal", [(b"number", b"%d" % number)])

    def close(self) -> None:
        with self._sending:
            if self._is_open and not self.is_over:
                self._client.hang_up()
            self._is_open = False
            self._client.close()
