"""The connections to a server that one connection of a guest needs. They are made on demand."""

from __future__ import annotations

import asyncio
import errno
import ssl
from dataclasses import dataclass

from chimera.network.http import http1, http2, limits
from chimera.network.http.messages import FailedError
from chimera.network.http.transport import Transport
from chimera.network.http.trust import HostTrust
from chimera.network.outbound.backend import (
    AddressDeniedError,
    HttpBackend,
    Outbound,
    UnreachableError,
)
from chimera.policy.hosts import Target


@dataclass(slots=True)
class UpstreamContext:
    """What all the connections of a sandbox share."""

    outside: HttpBackend
    trust: HostTrust
    extra_lines: int = 0


async def secure(
    wire: Transport, trust: HostTrust, name: str, *, offer_http2: bool = False
) -> None:
    """Starts TLS with a server, and verifies it."""
    try:
        context = trust.context()
        context.set_alpn_protocols(["h2"] * offer_http2 + ["http/1.1"])
        async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
            await wire.start_tls(context, name)
    except ssl.SSLCertVerificationError as error:
        raise FailedError(
            502,
            f"the certificate of {name} is refused: {error.verify_message.rstrip('.')}; "
            "to trust a private CA, name its file in SSL_CERT_FILE where Chimera is started",
        ) from None
    except TimeoutError:
        seconds = f"{limits.HANDSHAKE_SECONDS:g}"
        raise FailedError(504, f"{name} did not finish the TLS handshake in {seconds} s") from None
    except OSError as error:
        raise FailedError(502, f"the TLS handshake with {name} failed: {cause(error)}") from None


def cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return str(error.reason).lower().replace("_", " ")
    return "it took too long" if isinstance(error, TimeoutError) else "the connection was closed"


def through_proxy(line: Outbound, origin: str) -> tuple[bytes, list[tuple[bytes, bytes]]] | None:
    headers = line.proxy_headers
    return None if headers is None else (origin.encode(), list(headers.items()))


class Upstream:
    def __init__(
        self, reach: UpstreamContext, target: Target, tls: bool, line: Outbound | None
    ) -> None:
        self._reach, self._target, self._tls, self._spare = reach, target, tls, line
        self._connections: list[http1.ToServer | http2.Http2Connection] = []
        self._readers: set[asyncio.Task[None]] = set()
        self._lines = 0
        self._first = asyncio.Lock()
        self._is_http1 = False
        self.wants_http2 = False

    async def open(self, name: str) -> http1.ToServer | http2.Http2Stream:
        """`name` is the guest's spelling of the host, which the certificate has to bear."""
        if self._is_http1:
            return self._free() or await self._connect(name)
        async with self._first:  # If it turns out to speak HTTP/2, one connection will do.
            if not self._is_http1:
                return self._free() or await self._connect(name)
        return await self.open(name)

    def _free(self) -> http1.ToServer | http2.Http2Stream | None:
        for each in self._connections[:]:
            if not each.wire.is_closed and (stream := each.take()):
                return stream
            if each.wire.is_closed:
                self._connections.remove(each)
                self._count(-1)
        return None

    def _count(self, change: int) -> None:
        self._reach.extra_lines += max(self._lines + change - 1, 0) - max(self._lines - 1, 0)
        self._lines += change

    async def _connect(self, name: str) -> http1.ToServer | http2.Http2Stream:
        if self._lines and self._reach.extra_lines >= limits.EXTRA_LINES:
            raise FailedError(503, "the sandbox has too many connections to servers; try again")
        self._count(1)
        wire = None
        try:
            wire, line = await self._dial()
            if self._tls:
                await secure(wire, self._reach.trust, name, offer_http2=self.wants_http2)
            connection: http1.ToServer | http2.Http2Connection
            if wire.is_http2 or (self.wants_http2 and not self._tls):
                connection = await self._start_http2(wire)
            else:
                origin = f"http://{self._target}".removesuffix(":80")
                connection = http1.ToServer(wire, through_proxy(line, origin))
                self._is_http1 = True
            if not (stream := connection.take()):
                raise FailedError(502, "the server closed the connection, or does not speak HTTP")
        except BaseException:
            self._count(-1)
            if wire:
                wire.close()
            raise
        self._connections.append(connection)
        return stream

    async def _dial(self) -> tuple[Transport, Outbound]:
        is_plain = not (self._tls or self.wants_http2)
        line, self._spare = self._spare, None
        if line:
            wire = Transport(line.socket)
            if (is_plain or line.proxy_headers is None) and wire.is_quiet():
                return wire, line
            wire.close()
        try:
            line = await self._reach.outside.dial(self._target, plain_http=is_plain)
        except AddressDeniedError as error:
            raise FailedError(403, error.strerror or str(error)) from None
        except UnreachableError as error:
            status = 504 if error.errno == errno.ETIMEDOUT else 502
            raise FailedError(status, error.strerror or str(error)) from None
        return Transport(line.socket), line

    async def _start_http2(self, wire: Transport) -> http2.Http2Connection:
        connection = http2.Http2Connection(wire)
        self._readers.add(reader := asyncio.create_task(connection.run()))
        reader.add_done_callback(self._readers.discard)
        try:
            async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
                await connection.settled.wait()
        except TimeoutError:
            raise FailedError(504, "the server did not start HTTP/2 in time") from None
        return connection

    async def close(self) -> None:
        if self._spare:
            self._spare.socket.close()
        for each in self._connections:
            each.wire.close()
        self._count(-len(self._connections))
        self._connections.clear()
        if self._readers:
            await asyncio.wait(self._readers)
