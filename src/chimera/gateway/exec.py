"""One command for a client: its output as it comes, and how it ended."""

import base64
import codecs
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from chimera import text
from chimera.api import StreamedCommand, parse_seconds
from chimera.errors import ChimeraError, StartError, UsageError
from chimera.gateway import replies
from chimera.gateway.fleet import FleetSandbox, resolve_path
from chimera.gateway.models import Exec

MAX_OUTPUT = 16 << 20

_NAMES = {1: "stdout", 2: "stderr"}
_TIMED_OUT, _FAILED, _NOT_RUNNABLE, _NOT_FOUND = 124, 125, 126, 127


def _input(request: Exec) -> bytes:
    try:
        if request.encoding == "base64":
            return base64.b64decode(request.input, validate=True)
        return text.encode(request.input)
    except ValueError:
        raise UsageError(f"the input is not valid {request.encoding}") from None


@asynccontextmanager
async def _started(held: FleetSandbox, request: Exec) -> AsyncIterator[StreamedCommand]:
    """Raises only for a bad request. Leaving the block kills the command."""
    with held.use():
        async with held.box.stream(
            request.command,
            input=_input(request),
            timeout=None if request.timeout is None else parse_seconds(request.timeout),
            cwd=held.cwd if request.cwd is None else resolve_path(held.cwd, request.cwd),
            env={**os.environ, **request.env} if request.env else None,
            shell=isinstance(request.command, str),
        ) as command:
            yield command


def _ending(command: StreamedCommand) -> dict[str, Any]:
    ending: dict[str, Any] = {"signal": None, "timed_out": False, "error": None, "notes": []}
    try:
        status, timeout, warnings = command.result()
    except ChimeraError as error:
        unstarted = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        status = unstarted if isinstance(error, StartError) else _FAILED
        return {"status": status, **ending, "error": str(error)}
    if status < 0:
        status, ending["signal"] = 128 - status, -status
    if timeout is not None:
        status, ending["timed_out"] = _TIMED_OUT, True
    return {"status": status, **ending, "notes": warnings}


def _decoder(request: Exec) -> Callable[[bytes, bool], str]:
    """From a piece, and whether it is the last. A piece can end inside a character."""
    if request.encoding == "base64":
        return lambda data, _: base64.b64encode(data).decode()
    return codecs.getincrementaldecoder("utf-8")("replace").decode


async def streamed(held: FleetSandbox, request: Exec) -> AsyncGenerator[bytes]:
    decoders = {number: _decoder(request) for number in _NAMES}

    def line(number: int, data: bytes, is_last: bool) -> bytes:
        decoded = decoders[number](data, is_last)
        return replies.line({_NAMES[number]: decoded}) if decoded else b""

    async with _started(held, request) as command:
        yield b""  # The request is good, so the reply's head can go.
        async for number, data in command:
            yield line(number, data, False)
    yield line(1, b"", True) + line(2, b"", True) + replies.line(_ending(command))


async def collected(held: FleetSandbox, request: Exec) -> dict[str, Any]:
    kept, is_cut = {number: bytearray() for number in _NAMES}, False
    async with _started(held, request) as command:
        async for number, data in command:
            space = MAX_OUTPUT - len(kept[number])
            kept[number] += data[:space]
            is_cut |= len(data) > space
    outputs = {name: _decoder(request)(bytes(kept[n]), True) for n, name in _NAMES.items()}
    return {**outputs, "truncated": is_cut, **_ending(command)}
