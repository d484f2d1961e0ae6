"""`Sandbox`: runs commands, and blocks while it does."""

from __future__ import annotations

import errno
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

from chimera.api import arguments, files
from chimera.api.arguments import (
    Args,
    Path,
    RunCall,
    RunPipes,
    Stream,
    StreamCodec,
    takes_arguments_of,
)
from chimera.api.base import BaseSandbox
from chimera.api.capture import Captured, CapturePipes, CaptureRequest
from chimera.api.files import MAX_FILE_SIZE, DirectoryListing, FileCommand, FileContent
from chimera.api.handle import SupervisorRef
from chimera.api.pipes import PipeEnds
from chimera.control.commands import CommandRequest, CommandResult
from chimera.errors import StartError
from chimera.linux.loop import Loop

if TYPE_CHECKING:
    from chimera.api.process import Process


class Sandbox(BaseSandbox):
    """A policy and a workspace to run commands in. The keywords mirror `chimera run`'s options.

    In a `with` block one sandbox stays up, and runs any number of commands at once. Outside one,
    each `run` starts a sandbox and ends it. Those runs share the workspace and run one at a time,
    unless `rm=True`: then each has a workspace of its own, and they can overlap.
    """

    def __enter__(self) -> Self:
        self._handle.enter()
        return self

    def __exit__(self, *_: object) -> None:
        self._handle.leave()

    def start(self, *, cwd: Path | None = None, keep_unused: bool = True) -> None:
        """Bring the sandbox up until `close`, for the project around `cwd` or this directory.

        Without `keep_unused`, a new workspace is kept only if a command has run in it.
        """
        self._handle.enter(arguments.directory(cwd), keep=keep_unused)

    def close(self) -> None:
        """End the sandbox that is up, as the end of a `with` block does."""
        self._handle.leave(force=True)

    def checkpoint(self) -> str:
        """Save the workspace as it is. A sandbox that is up restarts, which ends its processes."""
        self._handle.make_workspace()
        return self.workspace.checkpoint()

    def rollback(self, checkpoint: str) -> None:
        """Discard what was written since a checkpoint. A sandbox that is up restarts."""
        self.workspace.rollback(checkpoint)

    @takes_arguments_of(RunCall)
    def run(self, call: RunCall) -> subprocess.CompletedProcess[Any]:
        """Run a command as `subprocess.run` does, and return when it has exited."""
        loop = Loop()
        with RunPipes(loop, call) as pipes:
            return pipes.result(self._execute(pipes.request(), loop))

    def capture(
        self,
        args: Args,
        *,
        limit: int,
        input: bytes = b"",
        timeout: float | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        shell: bool = False,
    ) -> Captured:
        """Run a command whose output may be of any size, and keep `limit` bytes of each stream.

        Half of those are from its start, and half from its end. A time-out raises nothing.
        """
        return self._capture(CaptureRequest(args, limit, input, timeout, cwd, env, shell))

    def read_file(self, path: Path, *, offset: int = 0, limit: int = MAX_FILE_SIZE) -> FileContent:
        """Up to `limit` bytes of a file, as a guest would read them. `~` is the guest's home."""
        return files.content(self._run_file_command(files.reading(path, offset, limit)), limit)

    def write_file(self, path: Path, data: bytes) -> None:
        """Write a file as a guest would, with the directories on the way. An old mode stays."""
        self._run_file_command(files.writing(path, data))

    def list_dir(self, path: Path = ".") -> DirectoryListing:
        """A directory's entries, as a guest sees them."""
        return files.entries(self._run_file_command(files.listing(path)))

    def popen(
        self,
        args: Args,
        *,
        bufsize: int = -1,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        text: bool = False,
        encoding: str | None = None,
        errors: str | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        shell: bool = False,
        pass_fds: Iterable[int] = (),
    ) -> Process:
        """Start a command as `subprocess.Popen` does, and return once its program runs."""
        from chimera.api.process import Process

        with PipeEnds() as ends:
            fds = ends.connect(stdin, stdout, stderr)
            command = arguments.command(args, fds, cwd, env, pass_fds, shell=shell)
            codec = StreamCodec(text, encoding, errors)
            return Process(args, self._handle, command, ends, bufsize, codec)

    def _run_file_command(self, command: FileCommand) -> Captured:
        try:
            return command.checked(self._capture(command.request(is_up=self._handle.is_up)))
        except StartError as error:
            raise command.error(errno.ENOEXEC, str(error)) from None

    def _capture(self, call: CaptureRequest) -> Captured:
        loop = Loop()
        with CapturePipes(loop, call) as pipes:
            return pipes.result(self._execute(pipes.request(), loop))

    def _execute(self, request: CommandRequest, loop: Loop) -> CommandResult:
        ref = self._handle.run(request, loop)
        if not isinstance(ref, SupervisorRef):
            return ref
        try:
            from chimera.api.exec_client import ExecClient

            with closing(ExecClient(ref, request, quiet=True)) as client:
                loop.watch(client.fd, client.receive)
                loop.run_until(lambda: client.is_over)
            return client.result()
        finally:
            self._handle.release(ref)
