"""Replies as JSON, and the HTTP status of each error."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chimera import errors

LINES = "application/x-ndjson"

_T = TypeVar("_T")


class HttpError(errors.ChimeraError):
    """An error that has a status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def line(content: Any) -> bytes:
    """In ASCII, where a byte of a name that is no UTF-8 can be written, as \\udc80 to \\udcff."""
    return json.dumps(content, separators=(",", ":")).encode() + b"\n"


class Json(Response):
    """A reply of one line of JSON."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return line(content)


_STATUSES: tuple[tuple[type[Exception], int], ...] = (
    (FileNotFoundError, 404),
    (PermissionError, 403),
    (errors.UsageError, 400),
    (errors.SetupError, 422),
)


def failure(error: Exception) -> Json:
    if isinstance(error, HttpError):
        return Json({"error": str(error)}, error.status)
    if isinstance(error, errors.ConflictError):
        return Json({"error": str(error), "paths": error.paths}, 409)
    if isinstance(error, OSError) and not isinstance(error, errors.ChimeraError):
        return Json({"error": errors.explain(error, "go on")}, 500)
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 409)
    return Json({"error": str(error)}, status)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def while_wanted(receive: Receive, work: Awaitable[_T]) -> _T | None:
    """The work is cancelled if the client goes away. Call this once the body has been read."""
    task, gone = asyncio.ensure_future(work), asyncio.create_task(_disconnect(receive))
    gone.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if not gone.done():
            raise
        return None
    finally:
        gone.cancel()


class StreamReply(Response):
    """Sends what a generator yields. An error before its first piece still gets its own status."""

    def __init__(self, pieces: AsyncGenerator[bytes], media_type: str = LINES) -> None:
        super().__init__()
        self._pieces, self._type = pieces, media_type.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_wanted(receive, self._send(send))

    async def _send(self, send: Send) -> None:
        async with aclosing(self._pieces):
            piece = await anext(self._pieces, None)
            headers = [(b"content-type", self._type)]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while piece is not None:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anext(self._pieces, None)
        await send({"type": "http.response.body"})
