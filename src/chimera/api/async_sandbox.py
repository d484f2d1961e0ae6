"""`AsyncSandbox`, and the processes that it starts."""

from __future__ import annotations

import asyncio
import os
import select
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Self, TypeVar

from chimera.api import arguments
from chimera.api.arguments import Args, Path, Stream
from chimera.api.base import BaseSandbox
from chimera.api.exec_client import ExecClient
from chimera.api.handle import SandboxHandle, Stay
from chimera.api.pipes import PipeEnds, Pipes
from chimera.control.commands import CommandRequest, CommandResult

_T = TypeVar("_T")
_LIMIT = 1 << 16
# The event loop holds a task only weakly.
_tasks: set[asyncio.Task[Any]] = set()


class EventLoop:
    """The running loop, as `Pipes` wants it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def watch(self, fd: int, ready: Callable[[int], None], events: int = select.POLLIN) -> None:
        add = self._loop.add_reader if events == select.POLLIN else self._loop.add_writer
        add(fd, ready, events)

    def unwatch(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        self._loop.remove_writer(fd)


async def _aside(work: Callable[[], _T], undo: Callable[[_T], object] = lambda _: None) -> _T:
    """On a thread, which cannot be cancelled. So a cancellation waits for it, and undoes it."""
    loop = asyncio.get_running_loop()
    future = loop.run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        with suppress(Exception):
            await loop.run_in_executor(None, undo, await future)
        raise


async def _hold(lifetime: SandboxHandle, command: CommandRequest) -> Stay:
    return await _aside(lambda: lifetime.hold(command.cwd, command.argv[0]), lifetime.release)


@asynccontextmanager
async def _sent(lifetime: SandboxHandle, command: CommandRequest) -> AsyncIterator[ExecClient]:
    stay = lifetime.hold_at_once()
    if stay is None:
        stay = await _hold(lifetime, command)
    try:
        errand = ExecClient(stay, command)
        try:
            yield errand
        finally:
            errand.close()
    finally:
        if stay.blocks > 0:
            lifetime.release(stay)
        else:
            await _aside(lambda: lifetime.release(stay))


async def _follow(errand: ExecClient, *, for_start: bool = False) -> None:
    loop, news = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(errand.fd, news.set)
    try:
        while not (errand.is_over or (for_start and errand.pid)):
            await news.wait()
            news.clear()
            errand.hear()
    finally:
        loop.remove_reader(errand.fd)


async def carry_out(lifetime: SandboxHandle, command: CommandRequest) -> CommandResult:
    async with _sent(lifetime, command) as errand:
        await _follow(errand)
    return errand.result()


class AsyncProcess:
    """A command in a sandbox, with the attributes and methods of `asyncio.subprocess.Process`."""

    def __init__(self, errand: ExecClient, held: AsyncExitStack) -> None:
        self._errand = errand
        self.pid = errand.pid
        self.returncode: int | None = None
        self.stdin: asyncio.StreamWriter | None = None
        self.stdout: asyncio.StreamReader | None = None
        self.stderr: asyncio.StreamReader | None = None
        self._end = asyncio.create_task(self._see_out(held))
        _tasks.add(self._end)
        self._end.add_done_callback(_tasks.discard)

    async def _see_out(self, held: AsyncExitStack) -> int:
        async with held:
            await _follow(self._errand)
        self.returncode = os.waitstatus_to_exitcode(self._errand.result().status)
        return self.returncode

    async def _connect(self, ends: PipeEnds, limit: int) -> None:
        loop = asyncio.get_running_loop()
        if file := ends.take(0, 0):
            transport, protocol = await loop.connect_write_pipe(
                lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), file
            )
            self.stdin = asyncio.StreamWriter(transport, protocol, None, loop)
        self.stdout = await _reader(ends.take(1, 0), limit)
        self.stderr = await _reader(ends.take(2, 0), limit)

    async def wait(self) -> int:
        return await asyncio.shield(self._end)

    def send_signal(self, signal: int) -> None:
        self._errand.signal(signal)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    async def communicate(self, input: bytes | None = None) -> tuple[Any, Any]:
        _, out, err = await asyncio.gather(
            self._feed(input), _read_all(self.stdout), _read_all(self.stderr)
        )
        await self.wait()
        return out, err

    async def _feed(self, given: bytes | None) -> None:
        if self.stdin:
            with suppress(ConnectionError):
                self.stdin.write(given or b"")
                await self.stdin.drain()
            self.stdin.close()


async def _reader(file: Any, limit: int) -> asyncio.StreamReader | None:
    if file is None:
        return None
    reader = asyncio.StreamReader(limit)
    loop = asyncio.get_running_loop()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), file)
    return reader


async def _read_all(reader: asyncio.StreamReader | None) -> bytes | None:
    return await reader.read() if reader else None


class AsyncSandbox(BaseSandbox):
    """`Sandbox` for asyncio, with the same keywords.

    In an `async with` block one sandbox stays up. Outside one, it is up while a command runs.
    """

    async def __aenter__(self) -> Self:
        await _aside(self._lifetime.enter, lambda _: self._lifetime.leave())
        return self

    async def __aexit__(self, *_: object) -> None:
        await _aside(self._lifetime.leave)

    async def checkpoint(self) -> str:
        """As `Sandbox.checkpoint`. Cancelling it waits until it is done."""
        await _aside(self._lifetime.make_workspace)
        return await _aside(lambda: self.workspace.checkpoint())

    async def rollback(self, checkpoint: str) -> None:
        """As `Sandbox.rollback`. Cancelling it waits until it is done."""
        await _aside(lambda: self.workspace.rollback(checkpoint))

    async def run(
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
    ) -> subprocess.CompletedProcess[Any]:
        """As `Sandbox.run`. Cancelling it kills the command's process group."""
        codec = arguments.codec(text, encoding, errors)
        streams = (input, stdin, stdout, stderr, capture_output, codec)
        run = arguments.RunCall(args, *streams, check, timeout, cwd, env, shell, pass_fds)
        with Pipes(EventLoop()) as pipes:
            return run.result(await carry_out(self._lifetime, run.command(pipes)), pipes)

    async def create_subprocess_exec(
        self,
        program: Path,
        *args: Path,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        limit: int = _LIMIT,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        pass_fds: Iterable[int] = (),
    ) -> AsyncProcess:
        """As `asyncio.create_subprocess_exec`."""
        with PipeEnds() as ends:
            fds = ends.connect(stdin, stdout, stderr)
            command = arguments.command((program, *args), fds, cwd, env, pass_fds, shell=False)
            async with AsyncExitStack() as held:
                errand = await held.enter_async_context(_sent(self._lifetime, command))
                await _follow(errand, for_start=True)
                if not errand.pid:
                    errand.result()
                process = AsyncProcess(errand, held.pop_all())
            try:
                await process._connect(ends, limit)
            except BaseException:
                process.kill()
                raise
        return process

    async def create_subprocess_shell(self, cmd: str | bytes, **keywords: Any) -> AsyncProcess:
        """As `asyncio.create_subprocess_shell`."""
        return await self.create_subprocess_exec("/bin/sh", "-c", cmd, **keywords)
