"""Publishes guests' ports on the host's loopback: those of --publish, and those they listen on."""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import ExitStack

from chimera.errors import SetupError, explain
from chimera.network.enforcer import Enforcer
from chimera.network.tcp.loopback import GuestListener
from chimera.policy.hosts import Address

MAX_AUTOMATIC = 128
MAX_ANNOUNCED = 8
_MAX_WATCHED = 256
_BACKLOG = 4096
_CHECK_EVERY = 0.1  # in seconds. Nothing tells us when a guest closes a socket.
_EPHEMERAL = range(32768, 61000)  # Linux's default, which a new namespace has
_ANNOUNCE_DELAY = 3
"""A port that the kernel picked is announced only after so many seconds, unlike a test's."""

Forward = Callable[[socket.socket, int, Address | None], None]
"""Forwards a client to a port of the guest's, at an address or else on loopback."""


def listen(sock: socket.socket, port: int) -> socket.socket:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    sock.bind(("::1" if sock.family == socket.AF_INET6 else "127.0.0.1", port))
    sock.listen(_BACKLOG)
    return sock


def _open(port: int, families: tuple[int, ...]) -> list[socket.socket]:
    """If another program had either address, `localhost` could lead there, so that is an error."""
    socks = []
    with ExitStack() as undo:
        for family in families:
            try:
                socks.append(undo.enter_context(_listening_socket(family, port)))
            except OSError as error:  # IPv6 may be switched off.
                if family == socket.AF_INET or error.errno == errno.EADDRINUSE:
                    raise
        undo.pop_all()
    return socks


def _listening_socket(family: int, port: int) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return listen(sock, port)
    except OSError:
        sock.close()
        raise


def _explain(error: OSError, port: int) -> str:
    other = 8000 + port if error.errno == errno.EACCES else port % 65535 + 1
    hint = f"choose another port of the host's, as in --publish {other}:{port}"
    return explain(error, f"publish port {port}", hint)


def open_requested(port: int) -> list[socket.socket]:
    """For --publish. Raises SetupError."""
    try:
        return _open(port, (socket.AF_INET, socket.AF_INET6))
    except OSError as error:
        raise SetupError(_explain(error, port)) from None


class PortPublisher:
    """Listens on the host's loopback for guests' servers. It runs in the network's thread."""

    def __init__(
        self,
        enforcer: Enforcer,
        forward: Forward,
        requested: list[tuple[socket.socket, int]],
        say: Callable[[str], None],
    ) -> None:
        """`requested` has the sockets of --publish, each with the guest's port."""
        self._enforcer, self._forward, self._loop = enforcer, forward, asyncio.get_running_loop()
        self._say = say
        self._requested_inside = {port for _, port in requested}
        self._requested_outside = {sock.getsockname()[1] for sock, _ in requested}
        self._host_sockets: dict[int, list[socket.socket]] = {}
        self._listeners: dict[int, list[GuestListener]] = {}
        self._announced: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None
        for sock, port in requested:
            self._serve(sock, port)

    def has(self, port: int) -> bool:
        """Whether this port of the host's is ours, or a guest listens on the same number."""
        if port in self._host_sockets or port in self._requested_outside:
            return True
        return any(each.is_listening for each in self._listeners.get(port, ()))

    def add(self, listener: GuestListener) -> None:
        """A guest has begun to listen. This owns `listener`."""
        port = listener.port
        if port in self._listeners or len(self._listeners) >= MAX_AUTOMATIC:
            self._release_unused()
        if sum(map(len, self._listeners.values())) >= _MAX_WATCHED:
            listener.close()
            return
        self._listeners.setdefault(port, []).append(listener)
        self._timer = self._timer or self._loop.call_later(_CHECK_EVERY, self._check)
        is_published = port in self._requested_inside or port in self._host_sockets
        if not (is_published or self._enforcer.rules.has_allowlist):
            self._publish(listener)

    def _publish(self, listener: GuestListener) -> None:
        port = listener.port
        if len(self._host_sockets) >= MAX_AUTOMATIC:
            self._announce(port, f"port {port} is not published: {MAX_AUTOMATIC} are already")
            return
        families = (socket.AF_INET6,) if listener.is_on_host else (socket.AF_INET, socket.AF_INET6)
        try:
            self._host_sockets[port] = _open(port, families)
        except OSError as error:
            if port not in _EPHEMERAL:
                self._announce(port, _explain(error, port))
            return
        for sock in self._host_sockets[port]:
            self._enforcer.supervisor.make_room(sock.fileno())
            self._serve(sock, port)
        self._enforcer.supervisor.log("publish", port=port)
        if port in _EPHEMERAL:
            self._loop.call_later(_ANNOUNCE_DELAY, self._announce_published, listener)
        else:
            self._announce_published(listener)

    def _announce_published(self, listener: GuestListener) -> None:
        if listener.is_listening:
            port = listener.port
            self._announce(port, f"published port {port} at localhost:{port}")

    def _announce(self, port: int, message: str) -> None:
        if port in self._announced or len(self._announced) > MAX_ANNOUNCED:
            return
        self._announced.add(port)
        if len(self._announced) > MAX_ANNOUNCED:
            listing = f"chimera events {self._enforcer.workspace} --kind publish"
            message = f"guests listen on more ports; `{listing}` lists those that are published"
        self._say(message)

    def _serve(self, sock: socket.socket, port: int) -> None:
        if sock.fileno() >= 0:
            self._loop.add_reader(sock, self._accept, sock, port)

    def _accept(self, sock: socket.socket, port: int) -> None:
        try:
            client, _ = sock.accept()
        except BlockingIOError:
            return
        except OSError:  # out of descriptors
            self._loop.remove_reader(sock)
            self._loop.call_later(_CHECK_EVERY, self._serve, sock, port)
            return
        client.setblocking(False)
        found = [each.address for each in self._listeners.get(port, ()) if each.is_listening]
        version = 6 if sock.family == socket.AF_INET6 else 4
        found.sort(key=lambda address: address.version != version)
        self._forward(client, port, found[0] if found else None)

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
        for sock in self._host_sockets.pop(port, ()):
            self._loop.remove_reader(sock)
            sock.close()

    def close(self) -> None:
        for port in list(self._listeners):
            self._release(port)
