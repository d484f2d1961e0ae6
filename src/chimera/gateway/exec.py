"""One command for a client: its output as it comes, and how it ended."""

from __future__ import annotations

import asyncio
import base64
import codecs
import fcntl
import os
import subprocess
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

from chimera import text
from chimera.api import arguments
from chimera.api.async_sandbox import EventLoop, carry_out
from chimera.api.pipes import Pipes
from chimera.control.commands import CommandRequest, CommandResult
from chimera.errors import ChimeraError, StartError, UsageError
from chimera.gateway import replies
from chimera.gateway.fleet import FleetSandbox, place
from chimera.gateway.models import Exec
from chimera.policy import options

MAX_OUTPUT = 16 << 20

_NAMES = {1: "stdout", 2: "stderr"}
_CHUNK = 1 << 16
_TIMED_OUT, _FAILED, _NOT_RUNNABLE, _NOT_FOUND = 124, 125, 126, 127
_DISCARD_EVERY = 0.05


class _Flow(Pipes):
    """Reads a stream again only when its last piece has been taken, so a slow client waits."""

    def __init__(self) -> None:
        super().__init__(EventLoop())
        self.pieces: asyncio.Queue[tuple[int, bytes] | None] = asyncio.Queue()

    def _collect(self, number: int, most: int) -> None:
        if data := _read(self._ours[number], most):
            self._loop.unwatch(self._ours[number])
            self.pieces.put_nowait((number, data))

    def go_on(self, number: int) -> None:
        self._loop.watch(self._ours[number], lambda _: self._collect(number, _CHUNK))

    def rest(self) -> list[tuple[int, bytes]]:
        """A background process may still be writing, so no end of file is waited for."""
        for number in _NAMES:
            self._collect(number, fcntl.fcntl(self._ours[number], fcntl.F_GETPIPE_SZ))
        return list(filter(None, (self.pieces.get_nowait() for _ in range(self.pieces.qsize()))))

    def __exit__(self, *_: object) -> None:
        outputs = [self._ours[number] for number in _NAMES if number in self._outputs]
        self._owned.difference_update(outputs)
        super().__exit__()
        for fd in outputs:
            _discard(fd)


def _read(fd: int, most: int) -> bytes | None:
    try:
        return os.read(fd, most)
    except BlockingIOError:
        return None


def _discard(fd: int) -> None:
    """A server that was left in the background would die of SIGPIPE at its next line of log."""
    if _read(fd, _CHUNK) == b"":
        os.close(fd)
    else:
        asyncio.get_running_loop().call_later(_DISCARD_EVERY, _discard, fd)


def _command(held: FleetSandbox, request: Exec, flow: _Flow) -> CommandRequest:
    try:
        if request.encoding == "base64":
            given = base64.b64decode(request.input, validate=True)
        else:
            given = text.encode(request.input)
    except ValueError:
        raise UsageError(f"the input is not valid {request.encoding}") from None
    fds = flow.connect(subprocess.PIPE if given else subprocess.DEVNULL, *[subprocess.PIPE] * 2)
    flow.serve(given)
    cwd = held.cwd if request.cwd is None else place(held.cwd, request.cwd)
    env = {**os.environ, **request.env} if request.env else None
    shell = isinstance(request.command, str)
    timeout = None if request.timeout is None else options.seconds(request.timeout, "timeout")
    made = arguments.command(request.command, fds, cwd, env, (), shell=shell)
    return made._replace(timeout=timeout)


def _ending(task: asyncio.Task[CommandResult]) -> dict[str, Any]:
    ending: dict[str, Any] = {"signal": None, "timed_out": False, "error": None, "notes": []}
    try:
        outcome = task.result()
    except ChimeraError as error:
        unstarted = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        status = unstarted if isinstance(error, StartError) else _FAILED
        return {"status": status, **ending, "error": str(error)}
    status = os.waitstatus_to_exitcode(outcome.status)
    if status < 0:
        status, ending["signal"] = 128 - status, -status
    if outcome.timeout is not None:
        status, ending["timed_out"] = _TIMED_OUT, True
    return {"status": status, **ending, "notes": outcome.warnings}


async def _follow(
    held: FleetSandbox, request: Exec, ending: dict[str, Any]
) -> AsyncGenerator[tuple[int, bytes]]:
    """Yields nothing of stdout once the request is found good. Closing it kills the command."""
    with held.use(), _Flow() as flow:
        task = asyncio.create_task(carry_out(held.lifetime, _command(held, request, flow)))
        task.add_done_callback(lambda _: flow.pieces.put_nowait(None))
        try:
            yield 1, b""
            while piece := await flow.pieces.get():
                yield piece
                flow.go_on(piece[0])
        finally:
            if not task.done():
                task.cancel()
                with suppress(asyncio.CancelledError, ChimeraError):
                    await task
        ending.update(_ending(task))
        for piece in flow.rest():
            yield piece


def _speller(request: Exec) -> Callable[[bytes, bool], str]:
    """From a piece, and whether it is the last. A piece can end inside a character."""
    if request.encoding == "base64":
        return lambda data, _: base64.b64encode(data).decode()
    return codecs.getincrementaldecoder("utf-8")("replace").decode


async def streamed(held: FleetSandbox, request: Exec) -> AsyncGenerator[bytes]:
    ending: dict[str, Any] = {}
    spell = {number: _speller(request) for number in _NAMES}

    def line(number: int, data: bytes, is_last: bool) -> bytes:
        spelled = spell[number](data, is_last)
        return replies.line({_NAMES[number]: spelled}) if spelled else b""

    async with aclosing(_follow(held, request, ending)) as pieces:
        async for number, data in pieces:
            yield line(number, data, False)
    yield line(1, b"", True) + line(2, b"", True) + replies.line(ending)


async def collected(held: FleetSandbox, request: Exec) -> dict[str, Any]:
    ending: dict[str, Any] = {}
    kept, is_cut = {number: bytearray() for number in _NAMES}, False
    async with aclosing(_follow(held, request, ending)) as pieces:
        async for number, data in pieces:
            room = MAX_OUTPUT - len(kept[number])
            kept[number] += data[:room]
            is_cut |= len(data) > room
    outputs = {name: _speller(request)(bytes(kept[n]), True) for n, name in _NAMES.items()}
    return {**outputs, "truncated": is_cut, **ending}
