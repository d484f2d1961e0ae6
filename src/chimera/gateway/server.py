"""Serves the application until a signal comes, and then ends the sandboxes."""

import asyncio
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from chimera.api import ending_signals, raise_nofile_limit
from chimera.gateway import app, listening
from chimera.gateway.access import ADMITTED
from chimera.gateway.fleet import Fleet, FleetConfig
from chimera.gateway.highlight import Highlighter
from chimera.gateway.tokens import Tokens

MAX_UNAUTHENTICATED = 256

_THREADS = 64
# Seconds. Longer than clients keep an idle connection, so none is closed as it is used again.
_KEEP_ALIVE = 120
_GRACE = 3

_unauthenticated: dict["_HttpConnection", None] = {}
"""The connections that may not have brought the token yet, oldest first."""


class _HttpConnection(H11Protocol):
    """A guest can connect too, and must not use up the descriptors of every supervisor here."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        raise_nofile_limit(transport.get_extra_info("socket").fileno())
        _unauthenticated[self] = None
        if len(_unauthenticated) > MAX_UNAUTHENTICATED:
            oldest = next(iter(_unauthenticated))
            del _unauthenticated[oldest]
            if ADMITTED not in (oldest.scope or {}):
                oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        _unauthenticated.pop(self, None)
        super().connection_lost(exc)


class _UvicornServer(uvicorn.Server):
    """Reaps idle sandboxes while it serves, and ends all of them before it stops."""

    def __init__(self, config: uvicorn.Config, fleet: Fleet, ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._fleet, self._ready = fleet, ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        await super().startup(sockets)
        self._reaping = asyncio.create_task(self._fleet.reap())
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port is held until no guest is left to take it, and wait there for the token."""
        self._reaping.cancel()
        await self._fleet.close()
        await super().shutdown(sockets)


def serve(
    fleet_config: FleetConfig,
    tokens: Tokens,
    sockets: list[socket.socket],
    ready: Callable[[], None],
) -> None:
    fleet = Fleet(fleet_config)
    with closing(Highlighter()) as highlighter:
        config = uvicorn.Config(
            app.make(fleet, tokens, highlighter),
            http=_HttpConnection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            proxy_headers=False,
            server_header=False,
            # A guest could fill the log with warnings of bad requests.
            log_level="error",
            access_log=False,
            backlog=listening.BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=_GRACE,
        )
        server = _UvicornServer(config, fleet, ready)
        for number in ending_signals():
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        asyncio.run(server.serve(sockets))
