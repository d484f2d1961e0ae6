"""One command in a sandbox that is up, followed over its own connection."""

import os
import select
import threading
import time

from chimera.api.handle import SupervisorRef
from chimera.control import client as clients
from chimera.control import messages
from chimera.control.commands import CommandRequest, CommandResult
from chimera.errors import UsageError
from chimera.text import say

_MAX_POLL = 3600


def _is_spare_terminal(fd: int) -> bool:
    """A pty that the caller made for the command, and not the caller's own."""
    try:
        return os.isatty(fd) and os.tcgetpgrp(fd) < 0
    except OSError:
        return True


class ExecClient:
    """The caller's side of one command.

    The command is killed, with its process group, if this is closed before it has ended.
    """

    def __init__(self, ref: SupervisorRef, command: CommandRequest, *, quiet: bool = False) -> None:
        """`quiet`: only its end is of interest."""
        self._supervisor, self._command = ref.supervisor, command
        self.pid = 0
        """Known once the program runs."""
        self.ended: CommandResult | None = None
        self._failure: BaseException | None = None
        self._reading, self._sending = threading.Lock(), threading.Lock()
        self._is_open = True
        fields = list(self._supervisor.fields)
        if _is_spare_terminal(command.fds[0]):
            fields.append((b"terminal", b"0"))
        if quiet:
            fields.append((b"quiet", b"1"))
        self._client = self._supervisor.connect()
        self.fd = self._client.fileno()
        try:
            clients.start(self._client, command, fields)
        except BaseException:
            self._client.close()
            raise

    @property
    def is_over(self) -> bool:
        return self.ended is not None or self._failure is not None

    def receive(self, _: int = 0) -> None:
        """Take what the sandbox has said so far."""
        try:
            while not self.is_over and (reply := self._client.receive(wait=False)):
                self.pid = self.pid or reply.number(b"pid") or 0
                ended = clients.outcome(reply, self._command)
                if b"ended" in reply and b"restarts" not in reply:
                    self._supervisor.explain_end()
                for warning in ended.warnings if ended else ():
                    say(warning)
                self.ended = ended
        except clients.GoneError as gone:
            self._failure = gone
            try:
                self._supervisor.explain_end()
            except Exception as error:
                self._failure = error
        except Exception as error:
            self._failure = error

    def result(self) -> CommandResult:
        """Raises why the command did not start, or why nobody knows how it ended."""
        if self._failure:
            raise self._failure
        assert self.ended
        return self.ended

    def wait(self, timeout: float | None = None, *, for_start: bool = False) -> bool:
        """Safe from several threads. False if the time was up."""
        deadline = None if timeout is None else time.monotonic() + max(timeout, 0)
        lock_timeout = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        if not self._reading.acquire(timeout=lock_timeout):
            return self.is_over
        try:
            waiting = select.poll()
            waiting.register(self.fd, select.POLLIN)
            while True:
                self.receive()
                if self.is_over:
                    self.close()
                if self.is_over or (for_start and self.pid):
                    return True
                left = _MAX_POLL if deadline is None else deadline - time.monotonic()
                if left <= 0:
                    return False
                waiting.poll(min(left, _MAX_POLL) * 1000)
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
