"""A socket, with or without TLS. A wait that is cancelled loses no bytes.

asyncio's own transports report failures through `logging`, which is the embedding program's.
"""

import asyncio
import errno
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from chimera.network.http import limits
from chimera.network.tcp import relay

CHUNK_SIZE = 256 << 10


class Transport:
    """A buffered socket. One task may read at a time, and any may write. Failures are OSErrors."""

    def __init__(self, peer: socket.socket) -> None:
        peer.setblocking(False)
        with suppress(OSError):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._fd = peer, peer.fileno()
        self._loop = asyncio.get_running_loop()
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._early = b""
        self._unsent = bytearray()
        self._drained = asyncio.Event()
        self._readable: asyncio.Future[None] | None = None
        self._can_write = True
        self._reads_in_a_row = 0
        self.is_closed = False
        self.received = 0

    @property
    def is_tls(self) -> bool:
        return self._tls is not None

    @property
    def is_http2(self) -> bool:
        return self._tls is not None and self._tls.selected_alpn_protocol() == "h2"

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """As the client if there is a `server_name`. It uses `context` before it first waits."""
        tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        while True:
            try:
                tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                pass
            finally:
                self._send(self._outgoing.read())
            if not (data := await self.read()):
                raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
            self._incoming.write(data)
        self._tls = tls

    def unread(self, data: bytes) -> None:
        self._early = data + self._early

    async def read(self) -> bytes:
        """Empty at the end."""
        self._reads_in_a_row += 1
        if (
            self._reads_in_a_row > 2
        ):  # A peer that is always ready must not keep the loop to itself.
            self._reads_in_a_row = 0
            await asyncio.sleep(0)
        while (data := self._read_now()) is None:
            self._reads_in_a_row = 0
            self._readable = self._loop.create_future()
            self._loop.add_reader(self._fd, self._wake)
            try:
                await self._readable
            finally:
                if not self.is_closed:
                    self._loop.remove_reader(self._fd)
        self.received += len(data)
        return data

    def is_quiet(self) -> bool:
        """Whether it is open, with nothing to read. If not, it is of no further use."""
        try:
            return self._read_now() is None
        except OSError:
            return False

    def _wake(self) -> None:
        if self._readable and not self._readable.done():
            self._readable.set_result(None)

    def _read_now(self) -> bytes | None:
        if self.is_closed:
            raise ConnectionAbortedError(errno.ECONNABORTED, "the connection was closed")
        if self._early:
            data, self._early = self._early, b""
            return data
        if self._tls and (plain := self._decrypt(self._tls)) is not None:
            return plain
        try:
            data = self._socket.recv(CHUNK_SIZE)
        except BlockingIOError:
            return None
        if not (self._tls and data):
            return data
        self._incoming.write(data)
        return self._decrypt(self._tls)

    def _decrypt(self, tls: ssl.SSLObject) -> bytes | None:
        pieces = []
        try:
            while self._incoming.pending or tls.pending():
                if not (piece := tls.read(1 << 14)):
                    raise ssl.SSLZeroReturnError
                pieces.append(piece)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._incoming.write(b"\0")  # so that the next call asks again, and gets the same
            return b"".join(pieces)
        if self._outgoing.pending:
            self._send(self._outgoing.read())
        return b"".join(pieces) or None

    def write(self, data: bytes | bytearray) -> None:
        """A failure shows in `drain`."""
        if not (data and self._can_write):
            return
        if self._tls:
            try:
                self._tls.write(data)
            except ssl.SSLError:
                self._stop_writing()
            data = self._outgoing.read()
        self._send(data)

    def _send(self, data: bytes | bytearray) -> None:
        if self._unsent:
            self._unsent += data
        elif data and self._can_write:
            sent = self._send_some(data)
            if sent < len(data) and self._can_write:
                self._unsent += memoryview(data)[sent:]
                self._drained.clear()
                self._loop.add_writer(self._fd, self._send_more)

    def _send_some(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            pass
        except OSError:
            self._stop_writing()
        return 0

    def _send_more(self) -> None:
        sent = self._send_some(self._unsent)
        del self._unsent[:sent]
        if not self._unsent:
            self._loop.remove_writer(self._fd)
            self._drained.set()

    def _stop_writing(self) -> None:
        if self._unsent:
            self._loop.remove_writer(self._fd)
        self._can_write, self._unsent = False, bytearray()
        self._drained.set()

    async def drain(self) -> None:
        while self._unsent:
            await self._drained.wait()
        if not self._can_write:
            raise BrokenPipeError(errno.EPIPE, "the connection was closed")

    async def copy_to(self, sink: Self, change: Callable[[bytes], bytes] = bytes) -> None:
        """Until the end or a failure, and then it ends `sink`."""
        with suppress(OSError):
            while data := await self.read():
                sink.write(change(data))
                await sink.drain()
        await sink.end()

    async def end(self) -> None:
        """Tells the peer that nothing more will come."""
        with suppress(OSError):
            if self._tls and self._can_write:
                self._incoming.read()  # OpenSSL would take what is unread for an error.
                with suppress(ssl.SSLError):
                    self._tls.unwrap()
                self._send(self._outgoing.read())
            await self.drain()
            self._socket.shutdown(socket.SHUT_WR)
        self._stop_writing()

    async def finish(self) -> None:
        """Closes without the reset that unread bytes cause, which could overtake an answer."""
        with suppress(OSError):
            await self.end()
            self._tls = None
            async with asyncio.timeout(limits.LINGER_SECONDS):
                while await self.read():
                    pass
        self.close()

    def close(self, *, reset: bool = False) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._stop_writing()
        self._loop.remove_reader(self._fd)
        self._wake()
        if reset:
            relay.reset(self._socket)
        else:
            self._socket.close()
