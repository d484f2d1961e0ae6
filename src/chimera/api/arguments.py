"""The arguments and results of a command, in the conventions of `subprocess`."""

import functools
import io
import locale
import math
import os
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from chimera.api.pipes import Pipes, Watching, descriptor_of
from chimera.control import messages
from chimera.control.commands import CommandRequest, CommandResult
from chimera.errors import ChimeraError, UsageError
from chimera.linux import host
from chimera.text import quote

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Args: TypeAlias = Path | Sequence[Path]
Stream: TypeAlias = int | IO[Any] | None

_CO_COROUTINE = 0x80  # `inspect` has it too, but takes as long to import as a run.
_P = ParamSpec("_P")
_Call = TypeVar("_Call")
_Self = TypeVar("_Self")
_Result = TypeVar("_Result")


class CommandFailedError(ChimeraError, subprocess.CalledProcessError):
    """`check=True`, and the command failed."""


class CommandTimedOutError(ChimeraError, subprocess.TimeoutExpired):
    """The time was up."""


class StreamCodec:
    """What `text`, `encoding` and `errors` say about a command's streams."""

    def __init__(self, text: bool, encoding: str | None = None, errors: str | None = None) -> None:
        self.is_text = bool(text or encoding or errors)
        self._encoding, self._errors = encoding, errors

    def encode(self, given: str | bytes | None) -> bytes:
        """Input as bytes. It must be a string for text streams, and bytes for others."""
        if given is None:
            return b""
        if isinstance(given, str) != self.is_text:
            raise UsageError("input must be a string with text=True, and bytes without")
        if isinstance(given, str):
            encoding = self._encoding or locale.getpreferredencoding(False)
            return given.encode(encoding, self._errors or "strict")
        return bytes(given)

    def decode(self, output: bytes | None) -> Any:
        """Output as the caller wants it."""
        return None if output is None else self.wrap(io.BytesIO(output)).read()

    def wrap(self, file: IO[bytes], *, line_buffering: bool = False) -> IO[Any]:
        """A binary stream as the caller wants it."""
        if not self.is_text:
            return file
        return io.TextIOWrapper(
            file, self._encoding, self._errors, line_buffering=line_buffering, write_through=True
        )


class RunCall:
    """The arguments of one call of `run`, checked. This is the signature of every `run`."""

    def __init__(
        self,
        args: Args,
        *,
        input: str | bytes | None = None,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        capture_output: bool = False,
        text: bool = False,
        encoding: str | None = None,
        errors: str | None = None,
        check: bool = False,
        timeout: float | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        shell: bool = False,
        pass_fds: Iterable[int] = (),
    ) -> None:
        if input is not None and stdin is not None:
            raise UsageError("give either input or stdin, not both")
        if capture_output and (stdout, stderr) != (None, None):
            raise UsageError("capture_output leaves no room for stdout or stderr")
        if timeout is not None and (not isinstance(timeout, int | float) or math.isnan(timeout)):
            raise UsageError(f"timeout takes a number of seconds, not {timeout!r}")
        self.args, self.cwd, self.env, self.shell = args, cwd, env, shell
        self.timeout, self.pass_fds, self._check = timeout, tuple(pass_fds), check
        self._codec = StreamCodec(text, encoding, errors)
        self.input = self._codec.encode(input)
        self.stdin = stdin if input is None else subprocess.PIPE
        self.stdout = subprocess.PIPE if capture_output else stdout
        self.stderr = subprocess.PIPE if capture_output else stderr

    __init__.__qualname__ = "run"  # what the TypeError for a misspelt keyword calls it

    def completed(
        self, returncode: int, limit: float | None, stdout: bytes | None, stderr: bytes | None
    ) -> subprocess.CompletedProcess[Any]:
        """What `run` returns or raises. `limit` is the time limit, if that ended the command."""
        out, err = self._codec.decode(stdout), self._codec.decode(stderr)
        if limit is not None:
            raise CommandTimedOutError(self.args, limit, out, err)
        if self._check and returncode:
            raise CommandFailedError(returncode, self.args, out, err)
        return subprocess.CompletedProcess(self.args, returncode, out, err)


def takes_arguments_of(
    record: Callable[_P, _Call],
) -> Callable[[Callable[[_Self, _Call], _Result]], Callable[Concatenate[_Self, _P], _Result]]:
    """Decorate a method that takes one `record`, so that callers give that record's arguments."""

    def decorate(method: Any) -> Any:
        def blocking(self: object, *args: _P.args, **keywords: _P.kwargs) -> Any:
            return method(self, record(*args, **keywords))

        async def asynchronous(self: object, *args: _P.args, **keywords: _P.kwargs) -> Any:
            return await blocking(self, *args, **keywords)

        is_async = method.__code__.co_flags & _CO_COROUTINE
        wrapper = functools.update_wrapper(asynchronous if is_async else blocking, method)
        wrapper.__wrapped__ = vars(record)["__init__"]  # `help` shows the signature of this.
        return wrapper

    return decorate


class RunPipes(Pipes):
    """Feeds and collects the streams of one `run`."""

    def __init__(self, loop: Watching, call: RunCall) -> None:
        super().__init__(loop)
        self._call = call

    def request(self) -> CommandRequest:
        call = self._call
        fds = self.connect(call.stdin, call.stdout, call.stderr)
        self.serve(call.input)
        made = command(call.args, fds, call.cwd, call.env, call.pass_fds, shell=call.shell)
        return made._replace(timeout=call.timeout)

    def result(self, ended: CommandResult) -> subprocess.CompletedProcess[Any]:
        returncode = os.waitstatus_to_exitcode(ended.status)
        return self._call.completed(returncode, ended.timeout, self.drain(1), self.drain(2))


def command(
    args: Args,
    streams: Mapping[int, int],
    cwd: Path | None,
    env: Mapping[str, str] | None,
    pass_fds: Iterable[int],
    *,
    shell: bool,
) -> CommandRequest:
    fds = {**streams, **{fd: descriptor_of(fd) for fd in pass_fds}}
    if len(fds) > messages.MAX_DESCRIPTORS:
        raise UsageError(f"a command can be given at most {messages.MAX_DESCRIPTORS} descriptors")
    start, argv = directory(cwd), _argv(args, shell=shell)
    return CommandRequest(argv, start, fds, None if env is None else _variables(env))


def directory(cwd: Path | None) -> bytes:
    return host.working_directory() if cwd is None else os.path.realpath(encode_word(cwd))


def encode_word(value: Any) -> bytes:
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeError):
        raise UsageError(f"{value!r} is neither a string nor a path") from None
    if b"\0" in encoded:
        raise UsageError(f"{quote(encoded)} holds a NUL byte")
    return encoded


def _argv(args: Args, *, shell: bool) -> tuple[bytes, ...]:
    words = tuple(map(encode_word, [args] if isinstance(args, str | bytes | os.PathLike) else args))
    if not words:
        raise UsageError("the command is empty; give at least a program")
    return (b"/bin/sh", b"-c", *words) if shell else words


def _variables(env: Mapping[str, str]) -> dict[bytes, bytes]:
    variables = {encode_word(name): encode_word(value) for name, value in env.items()}
    for name in variables:
        if not name or b"=" in name:
            raise UsageError(f"{quote(name)} cannot be the name of a variable")
    return variables
