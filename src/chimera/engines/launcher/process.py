"""One command in a sandbox that is up: starting it, and following it to its end."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping, Sequence
from signal import SIGCONT, SIGKILL, SIGTERM
from typing import TYPE_CHECKING, NamedTuple

from chimera import errors, text
from chimera.engines.launcher import wire
from chimera.engines.launcher.channel import StepError
from chimera.errors import SetupError
from chimera.isolation import steps as plan
from chimera.isolation.steps import Step

if TYPE_CHECKING:
    from chimera.engines.launcher.channel import Channel
    from chimera.isolation.steps import Starter
    from chimera.linux.loop import Loop, Timer

GRACE = 1.0
"""Seconds between SIGTERM and SIGKILL when time is up."""

# glibc's posix_spawn leaves its two private signals ignored in the launcher.
_RESTORE_SIGNALS = [
    Step("rt_sigaction", number, bytes(32), 0, 8, tolerate=plan.TOLERATE_ANY) for number in (32, 33)
]


class DirectoryError(SetupError, OSError):
    """The working directory cannot be entered. The subclasses are what `subprocess` raises."""

    def __str__(self) -> str:
        return str(self.strerror)


class DirectoryNotFoundError(DirectoryError, FileNotFoundError):
    pass


class NotDirectoryError(DirectoryError, NotADirectoryError):
    pass


class DirectoryClosedError(DirectoryError, PermissionError):
    pass


_DIRECTORY_ERRORS: dict[int, type[DirectoryError]] = {
    errno.ENOENT: DirectoryNotFoundError,
    errno.ENOTDIR: NotDirectoryError,
    errno.EACCES: DirectoryClosedError,
}


class Invocation(NamedTuple):
    argv: tuple[bytes, ...]
    environment: Mapping[bytes, bytes]
    cwd: bytes
    fds: Mapping[int, int]
    """Each of the guest's descriptors, and the one of this process that it is a copy of."""
    timeout: float | None = None
    flags: int = 0
    """Of `wire.SPAWN_*`."""
    foreground: int | None = None
    """A terminal in whose foreground it is to start."""
    umask: int | None = None


class ProcessListener:
    """Hears how a command is doing."""

    def started(self, group: int) -> None:
        """Its process exists."""

    def executed(self) -> None:
        """Its program runs."""

    def heard(self, number: int) -> None:
        """The terminal sent this signal to its group."""

    def stopped(self, number: int) -> None:
        pass

    def ended(self) -> None:
        """It has a status or a failure, or has outlived its grace."""


class LauncherProcess:
    def __init__(
        self,
        loop: Loop,
        init: Channel,
        engine: Starter,
        follower: ProcessListener,
        call: Invocation,
    ) -> None:
        self._loop, self._init, self._follower, self._call = loop, init, follower, call
        self.status: int | None = None
        """The wait status, once it has ended."""
        self.timed_out = self.is_over = False
        self._group = 0
        self._timer: Timer | None = None

        base = max(plan.PASSED, max(call.fds, default=0) + 1)
        passed, steps = [], []
        if call.foreground is not None:
            steps.append(Step("tcsetpgrp", base, op=plan.OP_FOREGROUND, tolerate=plan.TOLERATE_ANY))
            passed.append(call.foreground)
        for number, fd in call.fds.items():
            steps.append(Step("dup3", base + len(passed), number, 0))
            passed.append(fd)
        steps += [] if call.umask is None else [Step("umask", call.umask)]
        variables = [name + b"=" + value for name, value in call.environment.items()]
        last, more = engine.start(call.argv, variables, call.cwd, base + len(passed))
        self._report, theirs = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        try:
            self._request = init.send(
                wire.REQUEST_SPAWN,
                steps + _RESTORE_SIGNALS + last,
                [*passed, theirs, *more],
                flags=call.flags,
                base=base,
                listen=self._listen,
            )
        except BaseException:
            os.close(self._report)
            raise
        finally:
            os.close(theirs)
        loop.watch(self._report, lambda _: self._read_report())
        if call.timeout is not None:
            self._timer = loop.after(call.timeout, self._time_is_up)

    def _read_report(self) -> None:
        self._init.catch_up()
        if self._take_failure():
            self._end()
        elif not self.is_over:
            self._follower.executed()

    def _take_failure(self) -> bool:
        if self._report >= 0:
            try:
                failure = os.read(self._report, 2)
            except BlockingIOError:
                failure = b""
            if len(failure) == 2:
                step = Step("chdir") if failure[1] else Step("execve", op=plan.OP_EXEC)
                self._request.failure = StepError(step, failure[0])
            self._loop.unwatch(self._report)
            os.close(self._report)
            self._report = -1
        return self.failed_to_start

    def _listen(self, report: wire.Report) -> None:
        if report.kind == wire.REPORT_STARTED:
            self._group = report.pid
            self._follower.started(report.pid)
            if self.timed_out:  # There was no process to signal yet.
                self.signal(SIGTERM)
        elif report.kind == wire.REPORT_HEARD:
            self._follower.heard(report.value)
        elif report.kind == wire.REPORT_STATUS and os.WIFSTOPPED(report.value):
            self._follower.stopped(os.WSTOPSIG(report.value))
        else:
            self.status = report.value if report.kind == wire.REPORT_STATUS else None
            self._end()

    def _end(self) -> None:
        if not self.is_over:
            self.close()
            self._follower.ended()

    def close(self) -> None:
        self.is_over = True
        self._take_failure()
        self._loop.cancel(self._timer)
        self._init.forget(self._request)

    def signal(self, number: int, *, whole_group: bool = True) -> None:
        try:
            if self._group and not self.is_over:
                os.kill(-self._group if whole_group else self._group, number)
        except (ProcessLookupError, PermissionError):
            pass

    def _time_is_up(self) -> None:
        self.timed_out = True
        self.signal(SIGTERM)
        self.signal(SIGCONT)
        self._timer = self._loop.after(GRACE, self.kill)

    def kill(self) -> None:
        """Its group too. It is over at once, with no status."""
        if self.is_over:
            return
        self._init.catch_up()
        self.signal(SIGKILL)
        self._end()

    @property
    def failure(self) -> StepError | None:
        return self._request.failure

    @property
    def failed_to_start(self) -> bool:
        return self._request.failure is not None

    def check_started(self, warnings: Sequence[str] = ()) -> None:
        if self._request.failure:
            raise explain(self._request.failure, self._call.argv[0], self._call.cwd, warnings)


def explain(
    failure: StepError, program: bytes, cwd: bytes, warnings: Sequence[str] = ()
) -> errors.ChimeraError:
    cause = os.strerror(failure.errno)
    if failure.step.name == "chdir":
        return _DIRECTORY_ERRORS.get(failure.errno, DirectoryError)(
            failure.errno,
            f"cannot start in {text.show(cwd)} inside the sandbox: {cause}; it may be "
            "private there, or deleted by this workspace, so start from another directory",
            os.fsdecode(cwd),
        )
    if failure.step.name == "fork" and failure.errno == errno.EAGAIN:
        return SetupError(
            "cannot start another command: the sandbox is at its limit on processes (--pids), or "
            f"runs {wire.MAX_COMMANDS:,} commands already; wait until one has ended"
        )
    if failure.step.name != "execve" and failure.step.op != plan.OP_EXEC:
        return failure
    name, shown = os.fsdecode(program), text.quote(program)
    aside = "".join(f" ({warning})" for warning in warnings)
    if failure.errno in (errno.ENOENT, errno.ENOTDIR):
        is_path = "/" in name
        cause = "no such program, or its interpreter is missing" if is_path else "command not found"
        return errors.ProgramNotFoundError(failure.errno, f"{shown}: {cause}{aside}", name)
    return errors.ProgramNotRunnableError(failure.errno, f"{shown}: {cause}{aside}", name)
