"""The listening end of a sandbox's control socket. Each connection carries one request."""

from __future__ import annotations

import os
import select
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

from chimera import errors, text
from chimera.control import messages
from chimera.control.messages import Message
from chimera.errors import ChimeraError, UsageError
from chimera.linux.loop import Loop
from chimera.linux.rlimit import raise_nofile_limit
from chimera.workspace import store

_BACKLOG = 4096
_SEND_FLAGS = socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
# A client that reads nothing is dropped once this much waits for it.
_MAX_UNSENT = 16 << 20
_WAIT_FOR_DESCRIPTORS = 0.1

Handler: TypeAlias = Callable[["ControlConnection", Message], None]
"""Serves a connection's request. A ChimeraError or OSError that it raises goes to the client."""


class ControlConnection:
    """One client, as the server sees it. Nothing here blocks."""

    def __init__(
        self,
        loop: Loop,
        peer: socket.socket,
        handle: Handler,
        forget: Callable[[ControlConnection], None],
    ) -> None:
        self._loop, self._socket, self._handle, self._forget = loop, peer, handle, forget
        self._reader = messages.MessageReader(peer)
        self._take: Callable[[Message], None] = self._take_request
        self._closed: Callable[[], object] = tuple
        self._unsent = bytearray()
        self._is_open = True
        self._is_closing = self._is_borrowing = self._has_peer_ended = False
        loop.watch(peer.fileno(), self.poll)

    def poll(self, events: int) -> None:
        if events & select.POLLOUT:
            self._flush()
        try:
            if self._is_open and not self._reader.fill(socket.MSG_DONTWAIT):
                self._take_end()
            while self._is_open and (message := self._reader.take()) is not None:
                self._take(message)
        except BlockingIOError:
            pass
        except (ChimeraError, OSError) as error:
            self.refuse(error)

    def _take_end(self) -> None:
        if self._is_borrowing and not self._has_peer_ended:  # It still wants the last reply.
            self._has_peer_ended = True
            self._loop.unwatch(self._socket.fileno())
        else:
            self.close()

    def _take_request(self, request: Message) -> None:
        self._take = lambda _: None
        if request.word(b"chimera", b"") != messages.VERSION:
            raise UsageError(
                f"this sandbox speaks version {messages.VERSION.decode()} of the control protocol; "
                "use the Chimera that started it"
            )
        self.dispatch(request)

    def dispatch(self, request: Message) -> None:
        """Give the request to the handler, again if that has put it off."""
        try:
            if self._is_open:
                self._handle(self, request)
        except (ChimeraError, OSError) as error:
            self.refuse(error)

    def follow(self, take: Callable[[Message], None], closed: Callable[[], object]) -> None:
        """Hear of the messages after the request, and of the connection's end."""
        self._take, self._closed = take, closed

    def take_descriptors(self) -> list[int]:
        return self._reader.take_descriptors()

    def lend(self, event: bytes, fd: int) -> None:
        """Send a descriptor that the client may use until `is_peer_done`."""
        self._is_borrowing = True
        self.send(event, fds=[fd])

    @property
    def is_peer_done(self) -> bool:
        return self._has_peer_ended or not self._is_open

    def refuse(self, error: Exception) -> None:
        message = str(error)
        if isinstance(error, OSError) and not isinstance(error, ChimeraError):
            message = errors.explain(error, "serve the request")
        kind = b"usage" if isinstance(error, UsageError) else b"setup"
        self.send(b"error", [(b"kind", kind), (b"message", text.encode(message))])
        self.finish()

    def send(
        self, event: bytes, fields: Sequence[tuple[bytes, bytes]] = (), fds: Sequence[int] = ()
    ) -> None:
        """Only a connection's first reply can have descriptors."""
        if self._is_open:
            self._unsent += messages.encode([(b"event", event), *fields])
            self._flush(fds)

    def _flush(self, fds: Sequence[int] = ()) -> None:
        try:
            sent = self._socket.sendmsg([self._unsent], messages.rights(fds), _SEND_FLAGS)
            del self._unsent[:sent]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The end of the connection is about to be read.
        if len(self._unsent) > _MAX_UNSENT or (self._is_closing and not self._unsent):
            self.close()
        else:
            events = select.POLLIN | (select.POLLOUT if self._unsent else 0)
            self._loop.watch(self._socket.fileno(), self.poll, events)

    def finish(self) -> None:
        """Close once all has been sent."""
        self._is_closing = True
        if not self._unsent:
            self.close()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._forget(self)
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            self._reader.close()
            self._closed()


class ControlServer:
    """Accepts the user's own processes, but for those that `is_guest` knows by their pid."""

    def __init__(self, loop: Loop, handle: Handler, is_guest: Callable[[int], bool]) -> None:
        self._loop, self._handle, self._is_guest = loop, handle, is_guest
        self._listener: socket.socket | None = None
        self._directory = -1
        self._connections: set[ControlConnection] = set()

    def listen(self, workspace: int) -> None:
        """In a workspace's directory, whose lock the caller holds. Only the first call counts."""
        if self._listener is None:
            self._directory = workspace
            listener = socket.socket(socket.AF_UNIX)
            try:
                self._unlink()
                listener.bind(store.control_address(workspace))
                listener.listen(_BACKLOG)
            except OSError:
                listener.close()
                raise
            listener.setblocking(False)
            self._listener = listener
        self._watch()

    def _watch(self) -> None:
        if self._listener:
            self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self, _: int) -> None:
        assert self._listener
        try:
            peer = self._listener.accept()[0]
        except BlockingIOError:
            return
        except OSError:  # Out of descriptors. The client waits until a command has ended.
            self._loop.unwatch(self._listener.fileno())
            self._loop.after(_WAIT_FOR_DESCRIPTORS, self._watch)
            return
        raise_nofile_limit(peer.fileno())
        peer.setblocking(True)  # whatever default the host program has set
        pid, uid, _ = struct.unpack(
            "iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        # The state directory's mode and the isolation say the same. This holds without them.
        if uid != os.geteuid() or (pid != os.getpid() and self._is_guest(pid)):
            peer.close()
            return
        connection = ControlConnection(self._loop, peer, self._handle, self._connections.discard)
        self._connections.add(connection)
        connection.poll(select.POLLIN)

    def _unlink(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(store.CONTROL, dir_fd=self._directory)

    def stop_listening(self) -> None:
        """The connections that there are stay open."""
        if listener := self._listener:
            self._listener = None
            self._loop.unwatch(listener.fileno())
            with listener:
                self._unlink()

    def close(self) -> None:
        for connection in list(self._connections):
            connection.close()
