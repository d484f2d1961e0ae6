"""Keeps a command's output up to a bound, for callers that serve someone else."""

import os
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from chimera.api import arguments
from chimera.api.pipes import Pipes, Watching
from chimera.control.commands import CommandRequest, CommandResult
from chimera.errors import UsageError


class CaptureRequest(NamedTuple):
    """The arguments of one call of `capture`."""

    args: arguments.Args
    limit: int
    input: bytes = b""
    timeout: float | None = None
    cwd: arguments.Path | None = None
    env: Mapping[str, str] | None = None
    shell: bool = False


class CapturedStream(NamedTuple):
    """A stream's start and end, and how many bytes were left out between them."""

    head: bytes
    omitted: int
    tail: bytes


class Captured(NamedTuple):
    """What `capture` returns."""

    returncode: int
    timeout: float | None
    """The time limit, if it was hit."""
    stdout: CapturedStream
    stderr: CapturedStream
    warnings: list[str]
    """Of limits that were hit and of denials."""


class CapturePipes(Pipes):
    """Feeds one command, and collects its output with the middle cut out."""

    def __init__(self, loop: Watching, call: CaptureRequest) -> None:
        if type(call.limit) is not int or call.limit < 0:
            raise UsageError(f"limit takes a number of bytes, not {call.limit!r}")
        super().__init__(loop)
        self._call, self._half = call, call.limit // 2
        self._omitted = {1: 0, 2: 0}

    def request(self) -> CommandRequest:
        call = self._call
        fds = self.connect(subprocess.PIPE, subprocess.PIPE, subprocess.PIPE)
        self.serve(call.input)
        made = arguments.command(call.args, fds, call.cwd, call.env, (), shell=call.shell)
        return made._replace(timeout=call.timeout)

    def _collect(self, number: int, size: int) -> None:
        super()._collect(number, size)
        kept = self._outputs[number]
        if (excess := len(kept) - self._call.limit) > 0:
            del kept[self._half : self._half + excess]
            self._omitted[number] += excess

    def _output(self, number: int) -> CapturedStream:
        kept = self.drain(number) or b""
        cut = self._half if self._omitted[number] else len(kept)
        return CapturedStream(kept[:cut], self._omitted[number], kept[cut:])

    def result(self, ended: CommandResult) -> Captured:
        returncode = os.waitstatus_to_exitcode(ended.status)
        stdout, stderr = self._output(1), self._output(2)
        return Captured(returncode, ended.timeout, stdout, stderr, list(ended.warnings))
