"""One command under the launcher's init: starting it, and following it to its end."""

import os
import signal
from collections.abc import Callable
from signal import SIGCONT, SIGKILL, SIGTERM, SIGTTOU

from chimera.engines.launcher import wire
from chimera.engines.launcher.channel import Channel
from chimera.engines.launcher.driver import Driver
from chimera.engines.protocol import Command, ExitStatus, ProcessListener, StartFailure
from chimera.isolation.steps import OP_EXEC, OP_FOREGROUND, PASSED, TOLERATE_ANY, Step
from chimera.linux import host
from chimera.linux.loop import Loop, Timer

GRACE = 1.0
"""Seconds between SIGTERM and SIGKILL when time is up."""

# glibc's posix_spawn leaves its two private signals ignored in the launcher.
_RESTORE_SIGNALS = [
    Step("rt_sigaction", number, bytes(32), 0, 8, tolerate=TOLERATE_ANY) for number in (32, 33)
]


def _placement(command: Command) -> tuple[int, int | None]:
    """The flags of the request, and the terminal in whose foreground the command is to start."""
    job = command.job
    if job is None:
        flags = wire.SPAWN_SESSION if command.terminal is None else wire.SPAWN_TERMINAL
        return flags, command.terminal
    flags = 0 if job.catches_signals else wire.SPAWN_RELAY
    if job.terminal is not None:
        flags |= wire.SPAWN_SENTINEL
    return flags, job.terminal if job.in_foreground else None


class LauncherProcess:
    """A `GuestProcess` that is a process of the host's, and leads a process group there."""

    def __init__(
        self,
        loop: Loop,
        init: Channel,
        driver: Driver,
        command: Command,
        fds: dict[int, int],
        listener: ProcessListener,
        release: Callable[["LauncherProcess"], None],
    ) -> None:
        """`fds` take the place of the command's. `release` is called just before `ended`."""
        self._loop, self._init, self._listener, self._release = loop, init, listener, release
        self.pid = 0
        self._timed_out = self._is_over = False
        self._failure: StartFailure | None = None
        self._timer: Timer | None = None

        base = max(PASSED, max(fds, default=0) + 1)
        flags, terminal = _placement(command)
        passed, steps = [], []
        if terminal is not None:
            steps.append(Step("tcsetpgrp", base, op=OP_FOREGROUND, tolerate=TOLERATE_ANY))
            passed.append(terminal)
        for number, fd in fds.items():
            steps.append(Step("dup3", base + len(passed), number, 0))
            passed.append(fd)
        if command.umask is not None:
            steps.append(Step("umask", command.umask))
        variables = [name + b"=" + value for name, value in command.environment.items()]
        last, more = driver.exec_steps(command.argv, variables, command.cwd, base + len(passed))
        self._exec_pipe, theirs = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        try:
            self._request = init.send(
                wire.REQUEST_SPAWN,
                steps + _RESTORE_SIGNALS + last,
                [*passed, theirs, *more],
                flags=flags,
                base=base,
                listen=self._on_report,
            )
        except BaseException:
            os.close(self._exec_pipe)
            raise
        finally:
            os.close(theirs)
        loop.watch(self._exec_pipe, self._on_exec_pipe)
        if command.timeout is not None:
            self._timer = loop.after(command.timeout, self._on_timeout)

    def _on_exec_pipe(self, _: int) -> None:
        self._init.catch_up()
        self._collect_failure()
        if self._failure:
            self._end()
        elif not self._is_over:
            self._listener.executed()

    def _collect_failure(self) -> None:
        """A step's comes from init, and a later one through the pipe of `Driver.exec_steps`."""
        if error := self._request.failure:
            name = "execve" if error.step.op == OP_EXEC else error.step.name
            self._failure = StartFailure(name, error.errno)
        if self._exec_pipe < 0:
            return
        try:
            written = os.read(self._exec_pipe, 2)
        except BlockingIOError:
            written = b""
        if len(written) == 2:
            self._failure = StartFailure("chdir" if written[1] else "execve", written[0])
        self._loop.unwatch(self._exec_pipe)
        os.close(self._exec_pipe)
        self._exec_pipe = -1

    def _on_report(self, report: wire.Report) -> None:
        if report.kind == wire.REPORT_STARTED:
            self.pid = report.pid
            self._listener.started(self)
            if self._timed_out:  # There was no process to signal yet.
                self.signal(SIGTERM)
        elif report.kind == wire.REPORT_HEARD:
            self._listener.terminal_signalled(report.value)
        elif report.kind != wire.REPORT_STATUS:
            self._end()
        elif os.WIFSTOPPED(report.value):
            self._listener.stopped(os.WSTOPSIG(report.value))
        else:
            self._end(report.value)

    def _on_timeout(self) -> None:
        self._timed_out = True
        self.signal(SIGTERM)
        self.signal(SIGCONT)
        self._timer = self._loop.after(GRACE, self.kill)

    def _end(self, status: int = int(SIGKILL)) -> None:
        if self._is_over:
            return
        self._is_over = True
        self._collect_failure()
        self._loop.cancel(self._timer)
        self._init.forget(self._request)
        self._release(self)
        self._listener.ended(ExitStatus(status, self._timed_out, self._failure))

    def signal(self, number: int, *, whole_group: bool = True) -> None:
        try:
            if self.pid and not (self._is_over or self._init.ended):
                os.kill(-self.pid if whole_group else self.pid, number)
        except (ProcessLookupError, PermissionError):
            pass

    def kill(self) -> None:
        if not self._is_over:
            self._init.catch_up()
            self.signal(SIGKILL)
            self._end()

    def abandon(self) -> None:
        """The whole sandbox has been killed, so its pid may be another's by now."""
        self._end()

    def is_stopped(self) -> bool:
        """True if in doubt."""
        try:
            return host.stat_fields(self.pid)[0] == b"T"
        except (OSError, IndexError):
            return True

    def move_to_foreground(self, terminal: int) -> bool:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTTOU])
        try:
            os.tcsetpgrp(terminal, self.pid)
        except OSError:
            return False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return True
