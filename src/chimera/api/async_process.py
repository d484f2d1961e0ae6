"""Commands under asyncio: one that is awaited, an `AsyncProcess`, and one that is streamed."""

import asyncio
import fcntl
import os
import select
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from typing import Any, NamedTuple, TypeVar

from chimera.api.exec_client import ExecClient
from chimera.api.handle import SandboxHandle
from chimera.api.pipes import PipeEnds, Pipes
from chimera.control.commands import CommandRequest, CommandResult
from chimera.errors import ChimeraError

_T = TypeVar("_T")
_CHUNK = 1 << 16
_DISCARD_EVERY = 0.05
# The event loop holds a task only weakly.
_tasks: set[asyncio.Task[Any]] = set()


class AsyncioWatcher:
    """The running loop, as `Pipes` wants it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def watch(self, fd: int, ready: Callable[[int], None], events: int = select.POLLIN) -> None:
        add = self._loop.add_reader if events == select.POLLIN else self._loop.add_writer
        add(fd, ready, events)

    def unwatch(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        self._loop.remove_writer(fd)


async def in_thread(work: Callable[[], _T], undo: Callable[[_T], object] = lambda _: None) -> _T:
    """On a thread, which cannot be cancelled. So a cancellation waits for it, and undoes it."""
    loop = asyncio.get_running_loop()
    future = loop.run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        with suppress(Exception):
            await loop.run_in_executor(None, undo, await future)
        raise


@asynccontextmanager
async def _started(handle: SandboxHandle, command: CommandRequest) -> AsyncIterator[ExecClient]:
    ref = handle.try_hold()
    if ref is None:
        ref = await in_thread(lambda: handle.hold(command.cwd, command.argv[0]), handle.release)
    try:
        with closing(ExecClient(ref, command)) as client:
            yield client
    finally:
        if ref.blocks > 0:
            handle.release(ref)
        else:
            await in_thread(lambda: handle.release(ref))


async def _follow(client: ExecClient, *, for_start: bool = False) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(client.fd, readable.set)
    try:
        while not (client.is_over or (for_start and client.pid)):
            await readable.wait()
            readable.clear()
            client.receive()
    finally:
        loop.remove_reader(client.fd)


async def execute(handle: SandboxHandle, command: CommandRequest) -> CommandResult:
    async with _started(handle, command) as client:
        await _follow(client)
    return client.result()


class AsyncProcess:
    """A command in a sandbox, with the attributes and methods of `asyncio.subprocess.Process`."""

    def __init__(self, client: ExecClient, held: AsyncExitStack) -> None:
        self._client = client
        self.pid = client.pid
        self.returncode: int | None = None
        self.stdin: asyncio.StreamWriter | None = None
        self.stdout: asyncio.StreamReader | None = None
        self.stderr: asyncio.StreamReader | None = None
        self._end = asyncio.create_task(self._wait_and_release(held))
        _tasks.add(self._end)
        self._end.add_done_callback(_tasks.discard)

    async def _wait_and_release(self, held: AsyncExitStack) -> int:
        async with held:
            await _follow(self._client)
        self.returncode = os.waitstatus_to_exitcode(self._client.result().status)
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
        self._client.signal(signal)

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

    async def _feed(self, data: bytes | None) -> None:
        if self.stdin:
            with suppress(ConnectionError):
                self.stdin.write(data or b"")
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


async def spawn(
    handle: SandboxHandle, command: CommandRequest, ends: PipeEnds, limit: int
) -> AsyncProcess:
    """Returns once the program runs."""
    async with AsyncExitStack() as held:
        client = await held.enter_async_context(_started(handle, command))
        await _follow(client, for_start=True)
        if not client.pid:
            client.result()
        process = AsyncProcess(client, held.pop_all())
    try:
        await process._connect(ends, limit)
    except BaseException:
        process.kill()
        raise
    return process


class StreamResult(NamedTuple):
    """How a streamed command has ended."""

    returncode: int
    timeout: float | None
    """The time limit, if it was hit."""
    warnings: list[str]
    """Of limits that were hit and of denials."""


class StreamPipes(Pipes):
    """Reads a stream again only when its last piece has been taken, so the guest waits."""

    def __init__(self) -> None:
        super().__init__(AsyncioWatcher())
        self.pieces: asyncio.Queue[tuple[int, bytes] | None] = asyncio.Queue()

    def _collect(self, number: int, size: int) -> None:
        if data := _read(self._ours[number], size):
            self._loop.unwatch(self._ours[number])
            self.pieces.put_nowait((number, data))

    def resume(self, number: int) -> None:
        self._loop.watch(self._ours[number], lambda _: self._collect(number, _CHUNK))

    def rest(self) -> list[tuple[int, bytes]]:
        """A background process may still be writing, so no end of file is waited for."""
        for number in self._outputs:
            self._collect(number, fcntl.fcntl(self._ours[number], fcntl.F_GETPIPE_SZ))
        return list(filter(None, (self.pieces.get_nowait() for _ in range(self.pieces.qsize()))))

    def __exit__(self, *_: object) -> None:
        outputs = [self._ours[number] for number in self._outputs]
        self._owned.difference_update(outputs)
        super().__exit__()
        for fd in outputs:
            _discard(fd)


def _read(fd: int, size: int) -> bytes | None:
    try:
        return os.read(fd, size)
    except BlockingIOError:
        return None


def _discard(fd: int) -> None:
    """A server that was left in the background would die of SIGPIPE at its next line of log."""
    if _read(fd, _CHUNK) == b"":
        os.close(fd)
    else:
        asyncio.get_running_loop().call_later(_DISCARD_EVERY, _discard, fd)


class StreamedCommand:
    """What `AsyncSandbox.stream` gives. Iterating over it once yields `(1 or 2, bytes)`."""

    def __init__(self, handle: SandboxHandle, command: CommandRequest, pipes: StreamPipes) -> None:
        self._pipes = pipes
        self._task = asyncio.create_task(execute(handle, command))
        self._task.add_done_callback(lambda _: pipes.pieces.put_nowait(None))

    async def __aiter__(self) -> AsyncIterator[tuple[int, bytes]]:
        while piece := await self._pipes.pieces.get():
            yield piece
            self._pipes.resume(piece[0])
        for piece in self._pipes.rest():
            yield piece

    def result(self) -> StreamResult:
        """After the last piece. Raises why it did not start, or why its end is not known."""
        ended = self._task.result()
        returncode = os.waitstatus_to_exitcode(ended.status)
        return StreamResult(returncode, ended.timeout, list(ended.warnings))

    async def aclose(self) -> None:
        """Kill its process group, unless it has ended."""
        if self._task.cancel():
            with suppress(asyncio.CancelledError, ChimeraError):
                await self._task
