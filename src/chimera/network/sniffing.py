"""Tells a connection's protocol, and the server that it names, from bytes that stay unread."""

import asyncio
import re
import select
import socket
from collections.abc import Callable

MAX_PEEK = 1 << 16
"""The most bytes that are looked at to tell which protocol a guest speaks."""

TLS, SSH, HTTP, OTHER = "tls", "ssh", "http", "other"

# Whatever a lenient server might take for a request, or for the start of one.
_REQUEST = re.compile(rb"\s*+[!-~]++[ \t\v\f\r]++(/|\*|[\w+.-]++://|[^\n]*?HTTP/)", re.IGNORECASE)
_UNFINISHED = re.compile(rb"\s*+([!-~]++([ \t\v\f\r][^\n]*+)?)?")
_SETTINGS = b"\4\0\0\0\0\0"  # after the length of an HTTP/2 server's first frame
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, b"\0\0"


class _IncompleteError(Exception):
    """More bytes are needed."""


def protocol(first: bytes) -> str:
    if first[:1] == bytes([_HANDSHAKE]) and first[1:2] in (b"", b"\3"):
        return TLS
    return SSH if first.startswith(b"SSH-") else HTTP if _REQUEST.match(first) else OTHER


def is_decisive(first: bytes) -> bool:
    """Whether no further byte could change what `protocol` says."""
    return protocol(first) != OTHER or not _UNFINISHED.fullmatch(first)


def is_greeting(first: bytes) -> bool:
    """Whether a server that has said this unasked is no web server. It takes 9 bytes, or a line."""
    is_webs = first.startswith((b"HTTP", b"\x15\3")) or first[3:9] == _SETTINGS
    return has_greeting(first) and not is_webs


def has_greeting(first: bytes) -> bool:
    return len(first) >= 9 or first.endswith(b"\n")


def has_hello(data: bytes) -> bool:
    """Whether `server_name` can say all that it ever will."""
    try:
        _hello(data)
    except _IncompleteError:
        return False
    except ValueError:
        pass
    return True


def server_name(data: bytes) -> bytes | None:
    """Raises ValueError unless this starts with a whole ClientHello that has at most one name.

    `ssl` could find the name too, but it reports an odd one on stderr.
    """
    try:
        rest = _hello(data)[34:]  # past the version and the random bytes
        for width in (1, 2, 1):  # the session, the ciphers and the compressions
            _, rest = _field(rest, width)
        extensions, names = _field(rest, 2)[0] if rest else b"", []
        while extensions:
            kind, (body, extensions) = extensions[:2], _field(extensions[2:], 2)
            listed = _field(body, 2)[0] if kind == _SERVER_NAME else b""
            while listed:
                name, listed = _field(listed[1:], 2)
                names.append(name)
    except _IncompleteError:
        raise ValueError("the ClientHello is cut short") from None
    if len(names) > 1:
        raise ValueError("the ClientHello has several names")
    return names[0] if names else None


def _field(data: bytes, width: int) -> tuple[bytes, bytes]:
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise _IncompleteError
    return data[width:end], data[end:]


def _hello(data: bytes) -> bytes:
    """It may be spread over several records."""
    message = bytearray()
    while len(message) < 4 + int.from_bytes(message[1:4]):
        if data and data[0] != _HANDSHAKE:
            raise ValueError("no handshake")
        part, data = _field(data[3:], 2)
        message += part
    if message[0] != _CLIENT_HELLO:
        raise ValueError("no ClientHello")
    return bytes(message[4 : 4 + int.from_bytes(message[1:4])])  # A server reads no further.


async def ready(*readable: socket.socket, writable: socket.socket | None = None) -> socket.socket:
    """The first of the sockets to be ready."""
    loop = asyncio.get_running_loop()
    first: asyncio.Future[socket.socket] = loop.create_future()

    def note(which: socket.socket) -> None:
        if not first.done():
            first.set_result(which)

    try:
        for each in readable:
            loop.add_reader(each.fileno(), note, each)
        if writable:
            loop.add_writer(writable.fileno(), note, writable)
        return await first
    finally:
        for each in readable:
            loop.remove_reader(each.fileno())
        if writable:
            loop.remove_writer(writable.fileno())


async def peek(stream: socket.socket, is_enough: Callable[[bytes], object] = bool) -> bytes:
    """Less than enough if no more will come, or at MAX_PEEK."""
    seen = b""
    try:
        while True:
            try:
                data = stream.recv(MAX_PEEK, socket.MSG_PEEK)
            except BlockingIOError:
                await ready(stream)
                continue
            if not data or is_enough(data) or len(data) == MAX_PEEK:
                return data
            if data == seen and _has_hung_up(stream):
                return data
            if data == seen:  # Short of memory, the kernel wakes a reader early.
                await asyncio.sleep(0.01)
            seen = data
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(seen) + 1)
            await ready(stream)
    finally:
        if seen:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)


def _has_hung_up(stream: socket.socket) -> bool:
    waiting = select.poll()
    waiting.register(stream, select.POLLRDHUP)
    return bool(waiting.poll(0))
