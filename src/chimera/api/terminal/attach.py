"""Runs a command in a sandbox that is up, as if this process had started it.

The command gets this process's own descriptors, and the signals that this process gets. But a
terminal can control only one session, so a command that is to use it as such gets a pty, which is
relayed. So does one whose denials the user is asked about, since it must not reach the prompt.
"""

import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera.api.signals import not_ignored, signal_pipe
from chimera.control import client as clients
from chimera.control.client import ControlClient, Fields
from chimera.control.commands import CommandRequest, CommandResult
from chimera.control.messages import Message
from chimera.linux import host
from chimera.linux.loop import Loop
from chimera.supervisor.asking import Denial

if TYPE_CHECKING:
    from chimera.api.terminal.relay import PtyRelay

_FORWARDED = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGTSTP,
    signal.SIGCONT,
    signal.SIGWINCH,
)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK))
    except OSError:
        return False
    return True


class AttachedCommand:
    """The caller's side of one command, with job control and the prompt for denials."""

    def __init__(
        self, connect: Callable[[], ControlClient], command: CommandRequest, fields: Fields
    ) -> None:
        self._connect, self._command, self._fields = connect, command, list(fields)
        self._loop = Loop()
        self._relay: PtyRelay | None = None
        self._result: CommandResult | None = None
        self._interrupted = self._asked_to_stop = False

    def run(self) -> CommandResult:
        mask = os.umask(0)
        os.umask(mask)
        self._fields.append((b"umask", b"%d" % mask))
        with signal_pipe(not_ignored(_FORWARDED)) as signals:
            try:
                command = self._with_terminal()
                with self._connect() as self._client:
                    clients.start(self._client, command, self._fields)
                    if self._relay:
                        self._relay.begin()
                    self._loop.watch(self._client.fileno(), lambda _: self._receive(signals))
                    self._loop.run_until(lambda: self._result)
            finally:
                if self._relay:
                    self._relay.close()
        assert self._result
        is_relayed = self._relay is not None and self._relay.saw_interrupt
        if is_relayed and os.waitstatus_to_exitcode(self._result.status) == -signal.SIGINT:
            # The terminal was raw, so the script that called us has not had the signal.
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            os.killpg(0, signal.SIGINT)
            signal.signal(signal.SIGINT, handler)
        return self._result._replace(interrupted=self._interrupted or is_relayed)

    def _with_terminal(self) -> CommandRequest:
        command = self._command
        on_terminal = [number for number, fd in command.fds.items() if host.is_own_terminal(fd)]
        asks = _has_terminal() and self._is_asking()
        if asks:
            self._fields.append((b"asks", b"1"))
        if not (asks or {0, 1} <= set(on_terminal)):
            return command
        from chimera.api.terminal.relay import PtyRelay

        with self._connect() as client:
            client.request(b"terminal")
            master, slave = client.reader.take_descriptors()
        self._relay = PtyRelay(self._loop, master, slave, on_terminal)
        self._fields += [(b"terminal", b"%d" % number) for number in on_terminal[:1]]
        return command._replace(fds={**command.fds, **dict.fromkeys(on_terminal, slave)})

    def _is_asking(self) -> bool:
        with self._connect() as client:
            return b"asking" in client.request(b"status")

    def _receive(self, signals: int) -> None:
        while not self._result and (reply := self._client.receive(wait=False)):
            event = reply.word(b"event")
            if event == b"started":
                self._loop.watch(signals, lambda _: self._forward(os.read(signals, 256)))
            elif event == b"stopped" and (self._asked_to_stop or self._has_pty):
                self._suspend()
            elif event == b"ask":
                self._ask(reply)
            self._result = clients.outcome(reply, self._command)

    @property
    def _has_pty(self) -> bool:
        return self._relay is not None and self._relay.is_used

    def _ask(self, reply: Message) -> None:
        assert self._relay
        denial = Denial._make(reply.string(name.encode(), b"") for name in Denial._fields)
        answer = self._relay.ask(denial, self._client.fileno())
        self._client.send(b"answer", [(b"answer", answer.encode())])

    def _signal(self, number: int) -> None:
        self._client.send(b"signal", [(b"number", b"%d" % number), (b"group", b"1")])

    def _forward(self, numbers: bytes) -> None:
        for number in numbers:
            self._interrupted |= number == signal.SIGINT and _has_terminal()
            self._asked_to_stop |= number == signal.SIGTSTP
            if self._relay and number in (signal.SIGWINCH, signal.SIGCONT):
                self._relay.adjust()
            if number == signal.SIGTSTP and not self._has_pty:
                # The kernel drops the other for a group with no terminal.
                self._signal(signal.SIGSTOP)
            elif number != signal.SIGWINCH or not self._has_pty:
                self._signal(number)

    def _suspend(self) -> None:
        """Returns when the shell lets this job go on, whose SIGCONT is then passed on."""
        whole_group, self._asked_to_stop = not self._asked_to_stop, False
        if self._relay:
            self._relay.release_terminal()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(0 if whole_group else os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        if self._relay:
            self._relay.adjust()
        self._signal(signal.SIGCONT)
