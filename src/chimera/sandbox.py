"""`Sandbox`: the Python front door."""

from __future__ import annotations

import io
import locale
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from chimera import text as printing
from chimera.errors import ChimeraError, UsageError, WorkspaceError
from chimera.linux import host
from chimera.policy import options
from chimera.policy.model import Policy
from chimera.session.pipes import Pipes, descriptor
from chimera.session.run import Command, Session, working_directory
from chimera.supervisor import wire

if TYPE_CHECKING:
    from chimera.supervisor.asking import Denial
    from chimera.syscalls import SystemCalls
    from chimera.workspace.api import Workspace

_Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_Paths: TypeAlias = _Path | Iterable[_Path] | None
_Stream: TypeAlias = int | IO[Any] | None

# The terminal and an engine's own go along with them.
_MOST_DESCRIPTORS = wire.MAX_PASSED - 8


class CommandFailedError(ChimeraError, subprocess.CalledProcessError):
    """`check=True`, and the command failed."""


class CommandTimedOutError(ChimeraError, subprocess.TimeoutExpired):
    """The command was ended because its time was up."""


class Sandbox:
    """A policy and a workspace to run commands in. The keywords mirror `chimera run`'s options.

    Each `run` starts a sandbox and ends it. The runs of one `Sandbox` share its workspace and
    take turns, unless `rm=True`: then each has a workspace of its own, and they can overlap.
    """

    def __init__(
        self,
        *,
        rm: bool = False,
        workspace: str | Workspace | None = None,
        from_: str | Workspace | None = None,
        name: str | None = None,
        hide: _Paths = None,
        show: _Paths = None,
        env: Mapping[str, str | None] | Iterable[str] | None = None,
        ro: _Paths = None,
        rw: _Paths = None,
        socket: _Paths = None,
        net: str | None = None,
        timeout: float | str | None = None,
        mem: int | str | None = None,
        cpu: float | str | None = None,
        pids: int | None = None,
        disk: int | str | None = None,
        io_rbps: int | str | None = None,
        io_wbps: int | str | None = None,
        rootfs: _Path | None = None,
        device: _Paths = None,
        deny_syscall: str | Iterable[str] | None = None,
        allow_syscall: str | Iterable[str] | None = None,
        allow_exec: _Paths = None,
        on_deny: str | None = None,
        ask: Callable[[Denial], str] | None = None,
        audit: bool = False,
        profile: _Path | None = None,
        engine: str = "auto",
        strict: bool = False,
        system_calls: SystemCalls | None = None,
    ) -> None:
        given = dict(locals())
        for key in ("workspace", "from_"):
            given[key] = getattr(given[key], "id", given[key])
        self._settings = options.parse(given, working_directory(), host.home())
        self._handler = system_calls
        if system_calls is not None:
            from chimera import syscalls

            syscalls.wanted(system_calls)
        self._turn = threading.Lock()

    @property
    def workspace(self) -> Workspace:
        """Where the runs' writes are kept."""
        from chimera.workspace.api import Workspace

        if self._settings.rm:
            raise WorkspaceError(
                "this sandbox discards its workspace; leave out rm=True to keep it"
            )
        if self._settings.workspace is None:
            raise WorkspaceError("this sandbox has no workspace yet; run a command first")
        return Workspace.open(self._settings.workspace)

    def run(
        self,
        args: _Path | Sequence[_Path],
        *,
        input: str | bytes | None = None,
        stdin: _Stream = None,
        stdout: _Stream = None,
        stderr: _Stream = None,
        capture_output: bool = False,
        text: bool = False,
        encoding: str | None = None,
        errors: str | None = None,
        check: bool = False,
        timeout: float | None = None,
        cwd: _Path | None = None,
        env: Mapping[str, str] | None = None,
        shell: bool = False,
        pass_fds: Iterable[int] = (),
    ) -> subprocess.CompletedProcess[Any]:
        """Run a command as `subprocess.run` does, and return when all its processes have ended."""
        if input is not None and stdin is not None:
            raise UsageError("give either input or stdin, not both")
        if capture_output and (stdout is not None or stderr is not None):
            raise UsageError("capture_output leaves no room for stdout or stderr")
        if timeout is not None and (not isinstance(timeout, int | float) or math.isnan(timeout)):
            raise UsageError(f"timeout takes a number of seconds, not {timeout!r}")
        if capture_output:
            stdout = stderr = subprocess.PIPE
        codec = (encoding, errors) if text or encoding or errors else None
        argv = _argv(args, shell=shell)
        start = working_directory() if cwd is None else _folder(cwd)
        variables = None if env is None else _variables(env)

        with Pipes(_encode(input, codec)) as pipes:
            fds = pipes.connect(subprocess.PIPE if input is not None else stdin, stdout, stderr)
            fds.update({fd: descriptor(fd) for fd in pass_fds})
            if len(fds) > _MOST_DESCRIPTORS:
                raise UsageError(f"a command can be given at most {_MOST_DESCRIPTORS} descriptors")
            command = Command(argv, start, fds, variables, timeout, handler=self._handler)
            if self._settings.rm:
                outcome = Session(self._settings, _say, pipes.loop).run(command)
            else:
                with self._turn:
                    session = Session(self._settings, _say, pipes.loop)
                    try:
                        outcome = session.run(command)
                    finally:
                        self._continue_in(session.workspace_id)
            out, err = (_decode(pipes.drain(number), codec) for number in (1, 2))

        if outcome.timeout is not None:
            raise CommandTimedOutError(args, outcome.timeout, out, err)
        returncode = os.waitstatus_to_exitcode(outcome.status)
        if check and returncode:
            raise CommandFailedError(returncode, args, out, err)
        return subprocess.CompletedProcess(args, returncode, out, err)

    def _continue_in(self, workspace_id: str | None) -> None:
        """The options are stored with the workspace now, pinned to what they meant then."""
        if workspace_id:
            self._settings = options.Settings(
                Policy(), workspace=workspace_id, engine=self._settings.engine
            )


def _say(note: str) -> None:
    print(f"chimera: {note}", file=sys.stderr)


def _word(value: Any) -> bytes:
    try:
        word = os.fsencode(value)
    except (TypeError, UnicodeError):
        raise UsageError(f"{value!r} is neither a string nor a path") from None
    if b"\0" in word:
        raise UsageError(f"{printing.quote(word)} holds a NUL byte")
    return word


def _argv(args: _Path | Sequence[_Path], *, shell: bool) -> tuple[bytes, ...]:
    words = tuple(map(_word, [args] if isinstance(args, str | bytes | os.PathLike) else args))
    if not words:
        raise UsageError("the command is empty; give at least a program")
    return (b"/bin/sh", b"-c", *words) if shell else words


def _folder(cwd: _Path) -> bytes:
    return os.path.realpath(_word(cwd))


def _variables(env: Mapping[str, str]) -> dict[bytes, bytes]:
    variables = {_word(name): _word(value) for name, value in env.items()}
    for name in variables:
        if not name or b"=" in name:
            raise UsageError(f"{printing.quote(name)} cannot be the name of a variable")
    return variables


def _encode(given: str | bytes | None, codec: tuple[str | None, str | None] | None) -> bytes:
    if given is None:
        return b""
    if isinstance(given, str) and codec:
        return given.encode(codec[0] or locale.getpreferredencoding(False), codec[1] or "strict")
    if isinstance(given, str) or codec:
        raise UsageError("input must be a string with text=True, and bytes without")
    return bytes(given)


def _decode(output: bytes | None, codec: tuple[str | None, str | None] | None) -> Any:
    if output is None or codec is None:
        return output
    return io.TextIOWrapper(io.BytesIO(output), codec[0], codec[1]).read()
