"""`AsyncSandbox`: `Sandbox` for asyncio."""

import errno
import subprocess
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from subprocess import DEVNULL, PIPE
from typing import Any, Self

from chimera.api import arguments, files
from chimera.api.arguments import Args, Path, RunCall, RunPipes, Stream, takes_arguments_of
from chimera.api.async_process import (
    AsyncioWatcher,
    AsyncProcess,
    StreamedCommand,
    StreamPipes,
    execute,
    in_thread,
    spawn,
)
from chimera.api.base import BaseSandbox
from chimera.api.capture import Captured, CapturePipes, CaptureRequest
from chimera.api.files import MAX_FILE_SIZE, DirectoryListing, FileCommand, FileContent
from chimera.api.pipes import PipeEnds
from chimera.errors import StartError


class AsyncSandbox(BaseSandbox):
    """`Sandbox` for asyncio, with the same keywords.

    In an `async with` block one sandbox stays up. Outside one, it is up while a command runs.
    """

    async def __aenter__(self) -> Self:
        await in_thread(self._handle.enter, lambda _: self._handle.leave())
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self._handle.leave)

    async def start(self, *, cwd: Path | None = None, keep_unused: bool = True) -> None:
        """As `Sandbox.start`."""
        handle, directory = self._handle, arguments.directory(cwd)
        await in_thread(lambda: handle.enter(directory, keep=keep_unused), lambda _: handle.leave())

    async def close(self) -> None:
        """As `Sandbox.close`. Cancelling it waits until it is done."""
        await in_thread(lambda: self._handle.leave(force=True))

    async def checkpoint(self) -> str:
        """As `Sandbox.checkpoint`. Cancelling it waits until it is done."""
        await in_thread(self._handle.make_workspace)
        return await in_thread(lambda: self.workspace.checkpoint())

    async def rollback(self, checkpoint: str) -> None:
        """As `Sandbox.rollback`. Cancelling it waits until it is done."""
        await in_thread(lambda: self.workspace.rollback(checkpoint))

    @takes_arguments_of(RunCall)
    async def run(self, call: RunCall) -> subprocess.CompletedProcess[Any]:
        """As `Sandbox.run`. Cancelling it kills the command's process group."""
        with RunPipes(AsyncioWatcher(), call) as pipes:
            return pipes.result(await execute(self._handle, pipes.request()))

    async def capture(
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
        """As `Sandbox.capture`. Cancelling it kills the command's process group."""
        return await self._capture(CaptureRequest(args, limit, input, timeout, cwd, env, shell))

    @asynccontextmanager
    async def stream(
        self,
        args: Args,
        *,
        input: bytes = b"",
        timeout: float | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        shell: bool = False,
    ) -> AsyncIterator[StreamedCommand]:
        """Start a command whose output is taken piece by piece. Leaving the block kills it.

        What its background processes write after its end is discarded.
        """
        with StreamPipes() as pipes:
            fds = pipes.connect(PIPE if input else DEVNULL, PIPE, PIPE)
            pipes.serve(input)
            request = arguments.command(args, fds, cwd, env, (), shell=shell)
            command = StreamedCommand(self._handle, request._replace(timeout=timeout), pipes)
            async with aclosing(command):
                yield command

    async def read_file(
        self, path: Path, *, offset: int = 0, limit: int = MAX_FILE_SIZE
    ) -> FileContent:
        """As `Sandbox.read_file`."""
        done = await self._run_file_command(files.reading(path, offset, limit))
        return files.content(done, limit)

    async def write_file(self, path: Path, data: bytes) -> None:
        """As `Sandbox.write_file`."""
        await self._run_file_command(files.writing(path, data))

    async def list_dir(self, path: Path = ".") -> DirectoryListing:
        """As `Sandbox.list_dir`."""
        return files.entries(await self._run_file_command(files.listing(path)))

    async def create_subprocess_exec(
        self,
        program: Path,
        *args: Path,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        limit: int = 1 << 16,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        pass_fds: Iterable[int] = (),
    ) -> AsyncProcess:
        """As `asyncio.create_subprocess_exec`."""
        with PipeEnds() as ends:
            fds = ends.connect(stdin, stdout, stderr)
            command = arguments.command((program, *args), fds, cwd, env, pass_fds, shell=False)
            return await spawn(self._handle, command, ends, limit)

    async def create_subprocess_shell(self, cmd: str | bytes, **keywords: Any) -> AsyncProcess:
        """As `asyncio.create_subprocess_shell`."""
        return await self.create_subprocess_exec("/bin/sh", "-c", cmd, **keywords)

    async def _run_file_command(self, command: FileCommand) -> Captured:
        try:
            return command.checked(await self._capture(command.request(is_up=self._handle.is_up)))
        except StartError as error:
            raise command.error(errno.ENOEXEC, str(error)) from None

    async def _capture(self, call: CaptureRequest) -> Captured:
        with CapturePipes(AsyncioWatcher(), call) as pipes:
            return pipes.result(await execute(self._handle, pipes.request()))
