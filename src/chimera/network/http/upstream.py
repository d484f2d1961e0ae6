"""The connections to a server that one connection of a guest needs. They are made on demand."""

import asyncio
import errno
import ssl
from dataclasses import dataclass

from chimera.network.http import http1, http2, limits
from chimera.network.http.backend import HttpBackend
from chimera.network.http.messages import Headers, RequestError
from chimera.network.http.transport import Transport
from chimera.network.http.trust import HostTrust
from chimera.network.sockets import AddressDeniedError, Outbound, UnreachableError
from chimera.policy.hosts import Target


@dataclass(slots=True)
class UpstreamContext:
    """What all the connections of a sandbox share."""

    backend: HttpBackend
    trust: HostTrust
    extra_connections: int = 0


async def secure(
    transport: Transport, trust: HostTrust, name: str, *, offer_http2: bool = False
) -> None:
    """Starts TLS with a server, and verifies it."""
    try:
        context = trust.context()
        context.set_alpn_protocols(["h2", "http/1.1"] if offer_http2 else ["http/1.1"])
        async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
            await transport.start_tls(context, name)
    except ssl.SSLCertVerificationError as error:
        raise RequestError(
            502,
            f"the certificate of {name} is refused: {error.verify_message.rstrip('.')}; "
            "to trust a private CA, name its file in SSL_CERT_FILE where Chimera is started",
        ) from None
    except TimeoutError:
        seconds = f"{limits.HANDSHAKE_SECONDS:g}"
        raise RequestError(504, f"{name} did not finish the TLS handshake in {seconds} s") from None
    except OSError as error:
        raise RequestError(502, f"the TLS handshake with {name} failed: {cause(error)}") from None


def cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return str(error.reason).lower().replace("_", " ")
    return "it took too long" if isinstance(error, TimeoutError) else "the connection was closed"


def through_proxy(outbound: Outbound, origin: str) -> tuple[bytes, Headers] | None:
    headers = outbound.proxy_headers
    return None if headers is None else (origin.encode(), list(headers.items()))


class Upstream:
    """A pool of connections to one server, for one connection of a guest's."""

    def __init__(
        self, context: UpstreamContext, target: Target, tls: bool, outbound: Outbound | None
    ) -> None:
        self._context, self._target, self._tls, self._spare = context, target, tls, outbound
        self._connections: list[http1.ToServer | http2.Http2Connection] = []
        self._readers: set[asyncio.Task[None]] = set()
        self._count_open = 0
        self._first = asyncio.Lock()
        self._is_http1 = False
        self.wants_http2 = False

    async def open(self, name: str) -> http1.ToServer | http2.Http2Stream:
        """`name` is the host as the guest wrote it, which the certificate has to bear."""
        if self._is_http1:
            return self._free() or await self._connect(name)
        async with self._first:  # If it turns out to speak HTTP/2, one connection will do.
            if not self._is_http1:
                return self._free() or await self._connect(name)
        return await self.open(name)

    def _free(self) -> http1.ToServer | http2.Http2Stream | None:
        for each in self._connections[:]:
            if not each.transport.is_closed and (stream := each.take()):
                return stream
            if each.transport.is_closed:
                self._connections.remove(each)
                self._count(-1)
        return None

    def _count(self, change: int) -> None:
        extra_before = max(self._count_open - 1, 0)
        self._count_open += change
        self._context.extra_connections += max(self._count_open - 1, 0) - extra_before

    async def _connect(self, name: str) -> http1.ToServer | http2.Http2Stream:
        if self._count_open and self._context.extra_connections >= limits.EXTRA_CONNECTIONS:
            raise RequestError(503, "the sandbox has too many connections to servers; try again")
        self._count(1)
        transport = None
        try:
            transport, outbound = await self._dial()
            if self._tls:
                await secure(transport, self._context.trust, name, offer_http2=self.wants_http2)
            connection: http1.ToServer | http2.Http2Connection
            if transport.is_http2 or (self.wants_http2 and not self._tls):
                connection = await self._start_http2(transport)
            else:
                origin = f"http://{self._target}".removesuffix(":80")
                connection = http1.ToServer(transport, through_proxy(outbound, origin))
                self._is_http1 = True
            if not (stream := connection.take()):
                raise RequestError(502, "the server closed the connection, or does not speak HTTP")
        except BaseException:
            self._count(-1)
            if transport:
                transport.close()
            raise
        self._connections.append(connection)
        return stream

    async def _dial(self) -> tuple[Transport, Outbound]:
        is_plain = not (self._tls or self.wants_http2)
        outbound, self._spare = self._spare, None
        if outbound:
            transport = Transport(outbound.socket)
            if (is_plain or outbound.proxy_headers is None) and transport.is_quiet():
                return transport, outbound
            transport.close()
        try:
            outbound = await self._context.backend.dial(self._target, plain_http=is_plain)
        except AddressDeniedError as error:
            raise RequestError(403, error.strerror or str(error)) from None
        except UnreachableError as error:
            status = 504 if error.errno == errno.ETIMEDOUT else 502
            raise RequestError(status, error.strerror or str(error)) from None
        return Transport(outbound.socket), outbound

    async def _start_http2(self, transport: Transport) -> http2.Http2Connection:
        connection = http2.Http2Connection(transport)
        self._readers.add(reader := asyncio.create_task(connection.run()))
        reader.add_done_callback(self._readers.discard)
        try:
            async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
                await connection.settled.wait()
        except TimeoutError:
            raise RequestError(504, "the server did not start HTTP/2 in time") from None
        return connection

    async def close(self) -> None:
        if self._spare:
            self._spare.socket.close()
        for each in self._connections:
            each.transport.close()
        self._count(-len(self._connections))
        self._connections.clear()
        if self._readers:
            await asyncio.wait(self._readers)
