"""A command whose output is kept only up to a bound, for callers that serve someone else."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from chimera.api import arguments
from chimera.api.pipes import Pipes, Watching
from chimera.control.commands import CommandRequest, CommandResult
from chimera.linux.loop import Loop

if TYPE_CHECKING:
    from chimera.api.base import BaseSandbox


class CaptureRequest(NamedTuple):
    args: arguments.Args
    most: int
    """How many bytes of each stream are kept: half from its start, and half from its end."""
    timeout: float | None
    input: bytes = b""
    cwd: arguments.Path | None = None
    env: Mapping[str, str] | None = None


class CapturedStream(NamedTuple):
    head: bytes
    omitted: int
    tail: bytes


class Captured(NamedTuple):
    returncode: int
    timeout: float | None
    """The time limit, if it was hit."""
    stdout: CapturedStream
    stderr: CapturedStream
    warnings: list[str]


class _CapturePipes(Pipes):
    def __init__(self, loop: Watching, job: CaptureRequest) -> None:
        super().__init__(loop)
        self._job, self._half = job, job.most // 2
        self._omitted = {1: 0, 2: 0}

    def command(self) -> CommandRequest:
        job = self._job
        fds = self.connect(*[subprocess.PIPE] * 3)
        self.serve(job.input)
        command = arguments.command(job.args, fds, job.cwd, job.env, (), shell=False)
        return command._replace(timeout=job.timeout)

    def _collect(self, number: int, most: int) -> None:
        super()._collect(number, most)
        kept = self._outputs[number]
        if (excess := len(kept) - self._job.most) > 0:
            del kept[self._half : self._half + excess]
            self._omitted[number] += excess

    def _output(self, number: int) -> CapturedStream:
        kept = self.drain(number) or b""
        cut = self._half if self._omitted[number] else len(kept)
        return CapturedStream(kept[:cut], self._omitted[number], kept[cut:])

    def result(self, outcome: CommandResult) -> Captured:
        status = os.waitstatus_to_exitcode(outcome.status)
        return Captured(
            status, outcome.timeout, self._output(1), self._output(2), list(outcome.warnings)
        )


def run(box: BaseSandbox, job: CaptureRequest) -> Captured:
    from chimera.api.sandbox import carry_out

    loop = Loop()
    with _CapturePipes(loop, job) as pipes:
        return pipes.result(carry_out(box._lifetime, pipes.command(), loop))


async def run_async(box: BaseSandbox, job: CaptureRequest) -> Captured:
    """Cancelling it kills the command's process group."""
    from chimera.api.async_sandbox import EventLoop, carry_out

    with _CapturePipes(EventLoop(), job) as pipes:
        return pipes.result(await carry_out(box._lifetime, pipes.command()))
