"""The arguments and results of a command, as `subprocess` spells them."""

from __future__ import annotations

import io
import locale
import math
import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeAlias

from chimera import text as printing
from chimera.api.pipes import Pipes, descriptor
from chimera.control import messages
from chimera.control.commands import CommandRequest, CommandResult
from chimera.errors import ChimeraError, UsageError
from chimera.linux import host

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Args: TypeAlias = Path | Sequence[Path]
Stream: TypeAlias = int | IO[Any] | None
Codec: TypeAlias = tuple[str | None, str | None] | None


class CommandFailedError(ChimeraError, subprocess.CalledProcessError):
    """`check=True`, and the command failed."""


class CommandTimedOutError(ChimeraError, subprocess.TimeoutExpired):
    """The time was up."""


class RunCall(NamedTuple):
    """What `run` was called with."""

    args: Args
    input: str | bytes | None
    stdin: Stream
    stdout: Stream
    stderr: Stream
    capture_output: bool
    codec: Codec
    check: bool
    timeout: float | None
    cwd: Path | None
    env: Mapping[str, str] | None
    shell: bool
    pass_fds: Iterable[int]

    def outputs(self) -> tuple[Stream, Stream]:
        """Where stdout and stderr go. It refuses keywords that make no sense."""
        outputs, timeout = (self.stdout, self.stderr), self.timeout
        if self.input is not None and self.stdin is not None:
            raise UsageError("give either input or stdin, not both")
        if self.capture_output and outputs != (None, None):
            raise UsageError("capture_output leaves no room for stdout or stderr")
        if timeout is not None and (not isinstance(timeout, int | float) or math.isnan(timeout)):
            raise UsageError(f"timeout takes a number of seconds, not {timeout!r}")
        return (subprocess.PIPE, subprocess.PIPE) if self.capture_output else outputs

    def command(self, pipes: Pipes) -> CommandRequest:
        fds = pipes.connect(self.stdin if self.input is None else subprocess.PIPE, *self.outputs())
        pipes.serve(encode(self.input, self.codec))
        made = command(self.args, fds, self.cwd, self.env, self.pass_fds, shell=self.shell)
        return made._replace(timeout=self.timeout)

    def result(self, outcome: CommandResult, pipes: Pipes) -> subprocess.CompletedProcess[Any]:
        returncode = os.waitstatus_to_exitcode(outcome.status)
        return self.completed(returncode, outcome.timeout, pipes.drain(1), pipes.drain(2))

    def completed(
        self, returncode: int, limit: float | None, stdout: bytes | None, stderr: bytes | None
    ) -> subprocess.CompletedProcess[Any]:
        """`limit` is the time limit, if that ended the command."""
        out, err = decode(stdout, self.codec), decode(stderr, self.codec)
        if limit is not None:
            raise CommandTimedOutError(self.args, limit, out, err)
        if self.check and returncode:
            raise CommandFailedError(returncode, self.args, out, err)
        return subprocess.CompletedProcess(self.args, returncode, out, err)


def codec(text: bool, encoding: str | None, errors: str | None) -> Codec:
    return (encoding, errors) if text or encoding or errors else None


def command(
    args: Args,
    streams: Mapping[int, int],
    cwd: Path | None,
    env: Mapping[str, str] | None,
    pass_fds: Iterable[int],
    *,
    shell: bool,
) -> CommandRequest:
    fds = {**streams, **{fd: descriptor(fd) for fd in pass_fds}}
    if len(fds) > messages.MAX_DESCRIPTORS:
        raise UsageError(f"a command can be given at most {messages.MAX_DESCRIPTORS} descriptors")
    start = host.working_directory() if cwd is None else os.path.realpath(word(cwd))
    return CommandRequest(
        _argv(args, shell=shell), start, fds, None if env is None else _variables(env)
    )


def word(value: Any) -> bytes:
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeError):
        raise UsageError(f"{value!r} is neither a string nor a path") from None
    if b"\0" in encoded:
        raise UsageError(f"{printing.quote(encoded)} holds a NUL byte")
    return encoded


def _argv(args: Args, *, shell: bool) -> tuple[bytes, ...]:
    words = tuple(map(word, [args] if isinstance(args, str | bytes | os.PathLike) else args))
    if not words:
        raise UsageError("the command is empty; give at least a program")
    return (b"/bin/sh", b"-c", *words) if shell else words


def _variables(env: Mapping[str, str]) -> dict[bytes, bytes]:
    variables = {word(name): word(value) for name, value in env.items()}
    for name in variables:
        if not name or b"=" in name:
            raise UsageError(f"{printing.quote(name)} cannot be the name of a variable")
    return variables


def encode(given: str | bytes | None, codec: Codec) -> bytes:
    if given is None:
        return b""
    if isinstance(given, str) and codec:
        return given.encode(codec[0] or locale.getpreferredencoding(False), codec[1] or "strict")
    if isinstance(given, str) or codec:
        raise UsageError("input must be a string with text=True, and bytes without")
    return bytes(given)


def decode(output: bytes | None, codec: Codec) -> Any:
    if output is None or codec is None:
        return output
    return io.TextIOWrapper(io.BytesIO(output), codec[0], codec[1]).read()
