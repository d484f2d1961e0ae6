"""Answers a guest that addresses a proxy, so that the proxy is no way around the rules.

The guest never speaks to the real proxy. What it asks for is checked and served as a direct
connection would be, and then goes through that proxy with the login from the host's settings.
"""

import asyncio
import errno
import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress

from chimera.network import proxies, sniffing
from chimera.network.discovery.registries import target_of
from chimera.network.enforcer import Enforcer
from chimera.network.outbound import tunnels
from chimera.network.outbound.tunnels import receive
from chimera.network.sockets import AddressDeniedError, UnreachableError
from chimera.network.tcp.proxy import TcpConnection, TcpProxy
from chimera.policy import hosts
from chimera.policy.hosts import Address, Target

_TIMEOUT = 30  # in seconds, for a guest to say where it wants to go
_CONNECT = b"CONNECT "
_MAX_STRING = 255


class ProxyServer:
    """Acts as an HTTP or SOCKS proxy on one connection."""

    def __init__(
        self,
        guest: socket.socket,
        connection: TcpConnection,
        enforcer: Enforcer,
        name_of: Callable[[Address], str | None],
    ) -> None:
        """`name_of` gives the name behind an address that the sandbox's name server made up."""
        self._guest, self._connection = guest, connection
        self._enforcer, self._name_of = enforcer, name_of
        self._own, self._proxy = connection.target, enforcer.rules.proxy_at(connection.target)

    async def serve(self, tcp_proxy: TcpProxy) -> None:
        """Raises OSError where the guest is to see a reset."""
        async with asyncio.timeout(_TIMEOUT):
            first = await sniffing.peek(self._guest, lambda d: d[0] in (4, 5) or len(d) >= 8)
            if first.startswith(b"\5"):
                target, reply = await self._socks5(), _socks5_reply
            elif first.startswith(b"\4"):
                target, reply = await self._socks4(), _socks4_reply
            elif first.startswith(_CONNECT):
                target, reply = await self._connect(), _http_reply
            else:
                target = None
        connection = self._connection
        if target is None:
            inspector = tcp_proxy.inspection.inspector()
            await inspector.serve_proxied(self._guest, connection.pid, self._admit_request)
            return
        try:
            await self._admit(target)
            inner = await tcp_proxy.open(connection.target, connection.pid)
            connection.addresses, connection.dialing = inner.addresses, inner.dialing
            connection.is_to_proxy = inner.is_to_proxy
            if connection.is_to_proxy:
                raise AddressDeniedError(errno.EACCES, "a tunnel cannot lead to another proxy")
            if connection.dialing:
                await connection.dialing
        except UnreachableError as error:
            self._enforcer.log_failure(connection.target, connection.pid, error)
            await self._send(reply(error))
            return
        await self._send(reply(None))
        await tcp_proxy.serve(self._guest, connection)

    async def _admit_request(self, url: str | None) -> Target:
        """A request with no URL is for the proxy's own host, which may be a registry too."""
        target = self._own if url is None else target_of(url)
        if target is None:
            raise AddressDeniedError(errno.EINVAL, "the request's URL names no host")
        await self._admit(target)
        return self._connection.target

    async def _admit(self, target: Target) -> None:
        address = hosts.address_of(target.host)
        target = Target((address and self._name_of(address)) or target.host, target.port)
        if denied := self._enforcer.rules.check_server(target):
            await self._enforcer.appeal_or_raise(str(target), denied, self._connection.pid)
        proxies.ADDRESSED_PROXY.set(None if target == self._own else self._proxy)
        if target != self._connection.target:
            self._connection.target = target  # so that a live denial of it cuts this connection
            self._enforcer.log_connect(target, self._connection.pid)

    async def _send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._guest, data)

    async def _connect(self) -> Target:
        head = await tunnels.receive_head(self._guest)
        host, _, port = head.removeprefix(_CONNECT).partition(b" ")[0].rpartition(b":")
        return _target(host, int(port) if port.isdigit() and len(port) <= 5 else 0)

    async def _socks5(self) -> Target:
        await receive(self._guest, (await receive(self._guest, 2))[1])
        await self._send(b"\5\0")  # Every client can do without a login.
        _, command, _, kind = await receive(self._guest, 4)
        host, port = await tunnels.receive_socks_address(self._guest, kind)
        if kind in (tunnels.SOCKS_IPV4, tunnels.SOCKS_IPV6):
            host = str(ipaddress.ip_address(host)).encode()
        return _target(host, port if command == 1 else 0)

    async def _socks4(self) -> Target:
        head = await receive(self._guest, 8)
        await self._c_string()  # the user
        has_name = head[4:7] == bytes(3)
        host = await self._c_string() if has_name else socket.inet_ntoa(head[4:]).encode()
        return _target(host, int.from_bytes(head[2:4]) if head[1] == 1 else 0)

    async def _c_string(self) -> bytes:
        word = b""
        while (byte := await receive(self._guest, 1)) != b"\0":
            word += byte
            if len(word) > _MAX_STRING:
                raise OSError(errno.EPROTO, "a name is too long")
        return word


def _target(host: bytes, port: int) -> Target:
    with suppress(ValueError):
        if 0 < port < 65536:
            return Target(hosts.canonical(host.decode("ascii")), port)
    raise OSError(errno.EPROTO, "a proxy was not asked for a connection to a host and a port")


def _http_reply(error: OSError | None) -> bytes:
    if error is None:
        return b"HTTP/1.1 200 Connection established\r\n\r\n"
    status = b"403 Forbidden" if isinstance(error, AddressDeniedError) else b"502 Bad Gateway"
    body = f"chimera: {error.strerror}\n".encode(errors="replace")
    headers = b"Content-Type: text/plain\r\nContent-Length: %d\r\nConnection: close" % len(body)
    return b"HTTP/1.1 %b\r\n%b\r\n\r\n%b" % (status, headers, body)


def _socks5_reply(error: OSError | None) -> bytes:
    code = 0 if error is None else 2 if isinstance(error, AddressDeniedError) else 4
    return bytes([5, code, 0, tunnels.SOCKS_IPV4]) + bytes(6)


def _socks4_reply(error: OSError | None) -> bytes:
    return bytes([0, 90 if error is None else 91]) + bytes(6)
