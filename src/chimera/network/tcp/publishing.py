"""Publishes guests' ports on the host's loopback: those of --publish, and those they listen on."""

from __future__ import annotations

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from chimera.errors import SetupError, explain
from chimera.network.tcp.loopback import Listening
from chimera.policy.hosts import Address

if TYPE_CHECKING:
    from chimera.network.enforcer import Enforcer

MAX_AUTOMATIC = 128
MAX_ANNOUNCED = 8
_MAX_WATCHED = 256
_BACKLOG = 4096
_CHECK_EVERY = 0.1  # in seconds. Nothing tells us when a guest closes a socket.
_EPHEMERAL = range(32768, 61000)  # Linux's default, which a new namespace has
_LASTING = 3
"""A port that the kernel picked is announced only after so many seconds, unlike a test's."""

LetIn = Callable[[socket.socket, int, Address | None], None]
"""Takes a caller to a port of the guest's, at an address or else on loopback."""


def listen(door: socket.socket, port: int) -> socket.socket:
    door.setblocking(False)
    door.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    door.bind(("::1" if door.family == socket.AF_INET6 else "127.0.0.1", port))
    door.listen(_BACKLOG)
    return door


def _open(port: int, families: tuple[int, ...]) -> list[socket.socket]:
    """If another program had either address, `localhost` could lead there, so that is an error."""
    doors = []
    with ExitStack() as undo:
        for family in families:
            try:
                doors.append(undo.enter_context(_door(family, port)))
            except OSError as error:  # IPv6 may be switched off.
                if family == socket.AF_INET or error.errno == errno.EADDRINUSE:
                    raise
        undo.pop_all()
    return doors


def _door(family: int, port: int) -> socket.socket:
    door = socket.socket(family)
    try:
        door.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return listen(door, port)
    except OSError:
        door.close()
        raise


def _hint(error: OSError, port: int) -> str:
    other = 8000 + port if error.errno == errno.EACCES else port % 65535 + 1
    return f"choose another port of the host's, as in --publish {other}:{port}"


def open_asked(port: int) -> list[socket.socket]:
    """For --publish. Raises SetupError."""
    try:
        return _open(port, (socket.AF_INET, socket.AF_INET6))
    except OSError as error:
        raise SetupError(explain(error, f"publish port {port}", _hint(error, port))) from None


class Publisher:
    """In the network's thread."""

    def __init__(
        self,
        gate: Enforcer,
        let_in: LetIn,
        asked: list[tuple[socket.socket, int]],
        say: Callable[[str], None],
    ) -> None:
        """`asked` has the sockets of --publish, each with the guest's port."""
        self._gate, self._let_in, self._loop = gate, let_in, asyncio.get_running_loop()
        self._say = say
        self._asked_inside = {port for _, port in asked}
        self._asked_outside = {door.getsockname()[1] for door, _ in asked}
        self._doors: dict[int, list[socket.socket]] = {}
        self._listeners: dict[int, list[Listening]] = {}
        self._announced: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None
        for door, port in asked:
            self._serve(door, port)

    def has(self, port: int) -> bool:
        """Whether this port of the host's is ours, or a guest listens on the same number."""
        if port in self._doors or port in self._asked_outside:
            return True
        return any(each.is_listening for each in self._listeners.get(port, ()))

    def add(self, listener: Listening) -> None:
        """A guest has begun to listen. This owns `listener`."""
        port = listener.port
        if port in self._listeners or len(self._listeners) >= MAX_AUTOMATIC:
            self._release_unused()
        if sum(map(len, self._listeners.values())) >= _MAX_WATCHED:
            listener.close()
            return
        self._listeners.setdefault(port, []).append(listener)
        self._timer = self._timer or self._loop.call_later(_CHECK_EVERY, self._check)
        if not (self._gate.rules.is_closed or port in self._asked_inside or port in self._doors):
            self._publish(listener)

    def _publish(self, listener: Listening) -> None:
        port = listener.port
        if len(self._doors) >= MAX_AUTOMATIC:
            self._announce(port, f"port {port} is not published: {MAX_AUTOMATIC} are already")
            return
        families = (socket.AF_INET6,) if listener.is_on_host else (socket.AF_INET, socket.AF_INET6)
        try:
            self._doors[port] = _open(port, families)
        except OSError as error:
            if port not in _EPHEMERAL:
                self._announce(port, explain(error, f"publish port {port}", _hint(error, port)))
            return
        for door in self._doors[port]:
            self._gate.supervisor.make_room(door.fileno())
            self._serve(door, port)
        self._gate.supervisor.log("publish", port=port)
        if port in _EPHEMERAL:
            self._loop.call_later(_LASTING, self._announce_published, listener)
        else:
            self._announce_published(listener)

    def _announce_published(self, listener: Listening) -> None:
        if listener.is_listening:
            port = listener.port
            self._announce(port, f"published port {port} at localhost:{port}")

    def _announce(self, port: int, message: str) -> None:
        if port in self._announced or len(self._announced) > MAX_ANNOUNCED:
            return
        self._announced.add(port)
        if len(self._announced) > MAX_ANNOUNCED:
            listing = f"chimera events {self._gate.workspace} --kind publish"
            message = f"guests listen on more ports; `{listing}` lists those that are published"
        self._say(message)

    def _serve(self, door: socket.socket, port: int) -> None:
        if door.fileno() >= 0:
            self._loop.add_reader(door, self._accept, door, port)

    def _accept(self, door: socket.socket, port: int) -> None:
        try:
            caller, _ = door.accept()
        except BlockingIOError:
            return
        except OSError:  # out of descriptors
            self._loop.remove_reader(door)
            self._loop.call_later(_CHECK_EVERY, self._serve, door, port)
            return
        caller.setblocking(False)
        found = [each.address for each in self._listeners.get(port, ()) if each.is_listening]
        version = 6 if door.family == socket.AF_INET6 else 4
        found.sort(key=lambda address: address.version != version)
        self._let_in(caller, port, found[0] if found else None)

    def _check(self) -> None:
        self._release_unused()
        self._timer = self._loop.call_later(_CHECK_EVERY, self._check) if self._listeners else None

    def _release_unused(self) -> None:
        for port, listeners in list(self._listeners.items()):
            for each in [each for each in listeners if not each.is_listening]:
                listeners.remove(each)
                each.close()
            if not listeners:
                self._release(port)

    def _release(self, port: int) -> None:
        for listener in self._listeners.pop(port):
            listener.close()
        for door in self._doors.pop(port, ()):
            self._loop.remove_reader(door)
            door.close()

    def close(self) -> None:
        for port in list(self._listeners):
            self._release(port)
