"""Asks a proxy for a connection: by CONNECT, or by SOCKS 4, 4a or 5 (RFC 1928 and 1929)."""

from __future__ import annotations

import asyncio
import errno
import socket
from typing import TYPE_CHECKING

from chimera.network import sniffing
from chimera.network.enforcer import Enforcer
from chimera.network.proxies import Proxy
from chimera.policy import hosts
from chimera.policy.hosts import Target

if TYPE_CHECKING:
    from chimera.network.http.trust import HostTrust

SOCKS_IPV4, SOCKS_NAME, SOCKS_IPV6 = 1, 3, 4
_NO_LOGIN, _PASSWORD = 0, 2
_GRANTED = 90  # in SOCKS 4
_LOGIN_NEEDED = "give its URL the right login, as in {}://USER:PASSWORD@HOST:PORT"


class DeclinedError(OSError):
    """The proxy was reached, and does not make the connection."""

    def __init__(self, why: str) -> None:
        super().__init__(errno.ECONNREFUSED, why)


async def receive(stream: socket.socket, size: int) -> bytes:
    """Just so many bytes. What follows them stays unread."""
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(stream, size - len(data))):
            raise OSError(errno.ECONNRESET, "it hung up")
        data += more
    return data


async def receive_head(stream: socket.socket) -> bytes:
    """The head of an HTTP message, or nothing. What follows it stays unread."""
    seen = await sniffing.peek(stream, lambda data: b"\r\n\r\n" in data)
    return stream.recv(seen.find(b"\r\n\r\n") + 4) if b"\r\n\r\n" in seen else b""


async def receive_socks_address(stream: socket.socket, kind: int) -> tuple[bytes, int]:
    size = {SOCKS_IPV4: 4, SOCKS_IPV6: 16}.get(kind) or (await receive(stream, 1))[0]
    return await receive(stream, size), int.from_bytes(await receive(stream, 2))


async def request(sock: socket.socket, proxy: Proxy, target: Target) -> None:
    """Raises OSError."""
    if not proxy.is_socks:
        await _connect(sock, proxy, target)
    elif proxy.scheme.startswith("socks4"):
        await _socks4(sock, proxy, target)
    else:
        await _socks5(sock, proxy, target)


async def _ask(sock: socket.socket, message: bytes, size: int) -> bytes:
    await asyncio.get_running_loop().sock_sendall(sock, message)
    return await receive(sock, size)


async def _connect(sock: socket.socket, proxy: Proxy, target: Target) -> None:
    import h11

    client, where = h11.Connection(h11.CLIENT), str(target).encode()
    headers = [(b"host", where), *proxy.headers.items()]
    head = client.send(h11.Request(method=b"CONNECT", target=where, headers=headers))
    await asyncio.get_running_loop().sock_sendall(sock, head)
    client.receive_data(await receive_head(sock))
    try:
        status = getattr(client.next_event(), "status_code", None)
    except h11.ProtocolError:
        status = None
    if status == 407:
        raise DeclinedError(f"it answered 407; {_LOGIN_NEEDED.format(proxy.scheme)}")
    if not status or not 200 <= status < 300:
        raise DeclinedError(f"it answered {status}" if status else "it did not answer in HTTP")


async def _socks4(sock: socket.socket, proxy: Proxy, target: Target) -> None:
    address, user = hosts.address_of(target.host), proxy.login[0] if proxy.login else b""
    if address and address.version == 4:
        where = address.packed + user + b"\0"
    else:
        where = b"\0\0\0\1" + user + b"\0" + target.host.encode() + b"\0"
    reply = await _ask(sock, b"\4\1" + target.port.to_bytes(2) + where, 8)
    if reply[1] != _GRANTED:
        raise DeclinedError(f"it answered with the SOCKS error {reply[1]}")


async def _socks5(sock: socket.socket, proxy: Proxy, target: Target) -> None:
    methods = [_NO_LOGIN, _PASSWORD] if proxy.login else [_NO_LOGIN]
    version, method = await _ask(sock, bytes([5, len(methods), *methods]), 2)
    if version != 5:
        raise DeclinedError("it did not answer in SOCKS 5")
    is_accepted = method == _NO_LOGIN
    if method == _PASSWORD and proxy.login:
        login = b"\1" + b"".join(_with_length(each) for each in proxy.login)
        is_accepted = (await _ask(sock, login, 2))[1] == 0
    if not is_accepted:
        raise DeclinedError(f"it refused the login; {_LOGIN_NEEDED.format(proxy.scheme)}")
    if address := hosts.address_of(target.host):
        where = bytes([SOCKS_IPV4 if address.version == 4 else SOCKS_IPV6]) + address.packed
    else:
        where = bytes([SOCKS_NAME]) + _with_length(target.host.encode())
    _, error, _, kind = await _ask(sock, b"\5\1\0" + where + target.port.to_bytes(2), 4)
    if error:
        raise DeclinedError(f"it answered with the SOCKS error {error}")
    await receive_socks_address(sock, kind)


def _with_length(word: bytes) -> bytes:
    return bytes([len(word[:255])]) + word[:255]


async def start_tls(
    sock: socket.socket, name: str, trust: HostTrust, enforcer: Enforcer
) -> socket.socket:
    """Starts TLS with a proxy, and returns a socket that carries the plain text. Owns `sock`."""
    from chimera.network.http import upstream
    from chimera.network.http.messages import RequestError
    from chimera.network.http.transport import Transport

    outer = Transport(sock)
    try:
        await upstream.secure(outer, trust, name)
        ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    except BaseException as error:
        outer.close()
        if isinstance(error, RequestError):
            raise OSError(errno.ECONNREFUSED, str(error)) from None
        raise
    inner = Transport(ours)
    upload, download = enforcer.spawn(inner.copy_to(outer)), enforcer.spawn(outer.copy_to(inner))
    download.add_done_callback(lambda _: upload.cancel())
    upload.add_done_callback(lambda _: download.add_done_callback(close))

    def close(_: object) -> None:
        inner.close()
        outer.close()

    return theirs
