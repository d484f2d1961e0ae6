"""One command in a sandbox that is up: starting it, and following it to its end."""

from __future__ import annotations

import errno
import os
from _signal import SIGCONT, SIGTERM  # type: ignore[import-not-found]

from chimera import errors, plan, text
from chimera.errors import SetupError
from chimera.plan import Step
from chimera.supervisor import wire
from chimera.supervisor.launcher import StepError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from chimera.plan import Engine
    from chimera.supervisor.job import Job
    from chimera.supervisor.launcher import Channel
    from chimera.supervisor.loop import Loop

GRACE = 1.0
"""Seconds between SIGTERM and SIGKILL when time is up."""


class FolderError(SetupError, OSError):
    """The working directory cannot be entered. The subclasses are what `subprocess` raises."""

    def __str__(self) -> str:
        return str(self.strerror)


class FolderNotFoundError(FolderError, FileNotFoundError):
    pass


class NotAFolderError(FolderError, NotADirectoryError):
    pass


class FolderClosedError(FolderError, PermissionError):
    pass


_FOLDER_ERRORS: dict[int, type[FolderError]] = {
    errno.ENOENT: FolderNotFoundError,
    errno.ENOTDIR: NotAFolderError,
    errno.EACCES: FolderClosedError,
}


class Running:
    def __init__(
        self,
        init: Channel,
        engine: Engine,
        job: Job,
        argv: tuple[bytes, ...],
        environment: Mapping[bytes, bytes],
        cwd: bytes,
        fds: Mapping[int, int],
        *,
        relay: bool,
    ) -> None:
        self._init, self._job = init, job
        self._argv, self._cwd = argv, cwd
        self.status: int | None = None
        """The wait status, once it has ended."""
        self.timed_out = False
        self._given_up = False

        base = max(plan.PASSED, max(fds, default=0) + 1)
        passed = list(fds.values())
        steps = []
        if job.holds_terminal and job.terminal is not None:
            place = base + len(passed)
            steps.append(
                Step("tcsetpgrp", place, op=plan.OP_FOREGROUND, tolerate=plan.TOLERATE_ANY)
            )
            passed.append(job.terminal)
        steps += [Step("dup3", base + index, number, 0) for index, number in enumerate(fds)]
        variables = [name + b"=" + value for name, value in environment.items()]
        last, more = engine.start(argv, variables, cwd, base + len(passed), self._fail)
        steps += last
        passed += more
        flags = wire.SPAWN_RELAY if relay else 0
        flags |= wire.SPAWN_SENTINEL if job.terminal is not None else 0
        self._request = init.send(
            wire.REQUEST_SPAWN, steps, passed, flags=flags, base=base, listen=self._listen
        )

    def _fail(self, in_chdir: bool, number: int) -> None:
        step = Step("chdir") if in_chdir else Step("execve", op=plan.OP_EXEC)
        self._request.failure = StepError(step, number)

    def _listen(self, report: wire.Report) -> None:
        if report.kind == wire.REPORT_STARTED:
            self._job.started(report.pid)
        elif report.kind == wire.REPORT_HEARD:
            self._job.heard(report.value)
        elif report.kind == wire.REPORT_STATUS and os.WIFSTOPPED(report.value):
            self._job.stopped(os.WSTOPSIG(report.value))
        elif report.kind == wire.REPORT_STATUS:
            self.status = report.value

    @property
    def failed_to_start(self) -> bool:
        return self._request.failure is not None

    def wait(self, loop: Loop, timeout: float | None) -> None:
        """Returns with no status if the command outlived its grace, or the sandbox was killed."""

        def give_up() -> None:
            self._given_up = True

        def time_is_up() -> None:
            self.timed_out = True
            self._job.signal(SIGTERM)
            self._job.signal(SIGCONT)
            loop.after(GRACE, give_up)

        if timeout is not None:
            loop.after(timeout, time_is_up)
        request = self._request
        loop.run_until(
            lambda: self.status is not None or self._given_up or request.failure or self._init.ended
        )
        if request.failure:
            raise self._explain(request.failure)

    def _explain(self, failure: StepError) -> errors.ChimeraError:
        cause = os.strerror(failure.errno)
        if failure.step.name == "chdir":
            return _FOLDER_ERRORS.get(failure.errno, FolderError)(
                failure.errno,
                f"cannot start in {text.show(self._cwd)} inside the sandbox: {cause}; it may be "
                "private there, or deleted by this workspace, so start from another folder",
                os.fsdecode(self._cwd),
            )
        if failure.step.op != plan.OP_EXEC:
            return failure
        name, shown = os.fsdecode(self._argv[0]), text.quote(self._argv[0])
        if failure.errno in (errno.ENOENT, errno.ENOTDIR):
            cause = (
                "no such program, or its interpreter is missing"
                if "/" in name
                else "command not found"
            )
            return errors.ProgramNotFoundError(failure.errno, f"{shown}: {cause}", name)
        return errors.ProgramNotRunnableError(failure.errno, f"{shown}: {cause}", name)
