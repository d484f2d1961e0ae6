"""Passes bytes between two sockets, without copying them and without looking."""

import asyncio
import fcntl
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress

_PIPE_SIZE = 1 << 20
_BATCH = 8  # before other connections get theirs
_FLAGS = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK


def reset(stream: socket.socket) -> None:
    """Its peer then sees an error, which it cannot take for the end of the data."""
    with suppress(OSError):
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    stream.close()


class SpliceRelay:
    """Splices connections through one shared pipe, which is empty whenever it changes hands."""

    def __init__(self) -> None:
        self.out, self.into = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with suppress(OSError):
            fcntl.fcntl(self.into, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)

    async def join(
        self,
        guest: socket.socket,
        server: socket.socket,
        cleared: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Until both have ended. The guest's bytes wait for `cleared`, which may raise OSError."""
        over: asyncio.Future[OSError | None] = asyncio.get_running_loop().create_future()

        def ended(error: OSError | None) -> None:
            if not over.done() and (error or all(each.is_over for each in pumps)):
                over.set_result(error)

        pumps = [_Pump(self, server, guest, ended), _Pump(self, guest, server, ended)]
        try:
            pumps[0].start()
            if cleared:
                await cleared()
            pumps[1].start()
            if error := await over:
                raise error
        finally:
            for each in pumps:
                each.stop()

    def close(self) -> None:
        os.close(self.out)
        os.close(self.into)


class _Pump:
    """Moves the bytes of one direction."""

    def __init__(
        self,
        relay: SpliceRelay,
        source: socket.socket,
        sink: socket.socket,
        ended: Callable[[OSError | None], None],
    ) -> None:
        self._relay, self._source, self._sink, self._ended = relay, source.fileno(), sink, ended
        self._loop = asyncio.get_running_loop()
        self._unsent = memoryview(b"")
        self._size = _PIPE_SIZE // 4
        """What is taken at once. It shrinks for a slow sink, since the rest waits in memory."""
        self._is_reading = self.is_over = False

    def start(self) -> None:
        self._is_reading = True
        self._loop.add_reader(self._source, self._move)

    def stop(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self._loop.remove_reader(self._source)
        elif self._unsent:
            self._unsent = memoryview(b"")
            self._loop.remove_writer(self._sink.fileno())

    def _end(self, error: OSError | None) -> None:
        self.stop()
        self.is_over = True
        if error is None:
            with suppress(OSError):
                self._sink.shutdown(socket.SHUT_WR)
        self._ended(error)

    def _move(self) -> None:
        relay = self._relay
        for _ in range(_BATCH):
            taken = sent = 0
            try:
                taken = os.splice(self._source, relay.into, self._size, flags=_FLAGS)
                if not taken:
                    return self._end(None)
                sent = os.splice(relay.out, self._sink.fileno(), taken, flags=_FLAGS)
            except BlockingIOError:
                pass
            except OSError as error:
                if taken:
                    os.read(relay.out, taken)
                return self._end(error)
            if sent < taken:
                self.stop()
                self._unsent = memoryview(os.read(relay.out, taken - sent))
                self._size = max(self._size // 2, 1 << 16)
                return self._loop.add_writer(self._sink.fileno(), self._drain)
            if taken < self._size:
                return None
            self._size = min(self._size * 2, _PIPE_SIZE)
        return None

    def _drain(self) -> None:
        try:
            rest = self._unsent[self._sink.send(self._unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            return
        except OSError as error:
            self._end(error)
            return
        if rest:
            self._unsent = rest
        else:
            self.stop()
            self.start()
