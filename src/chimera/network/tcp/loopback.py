"""The sandbox's own loopback, in a network namespace or in place of one."""

import errno
import ipaddress
import select
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from chimera.linux import calls, host
from chimera.network import sockets
from chimera.network.enforcer import SupervisorLink
from chimera.network.outbound.dialer import connected
from chimera.network.sockets import LOOPBACK, GuestSocket, fail
from chimera.policy.hosts import Address

MAX_BOUND = 512
"""Of sockets at a time, without a namespace."""
_LOOPBACK6 = ipaddress.IPv6Address("::1")
_LISTENING = b"0A"
_LISTING_VALID = 1.0


class _Watch:
    """A guest's socket, of which nothing is kept that would hold it open."""

    def __init__(self, guest: GuestSocket) -> None:
        # The kernel takes a socket out of this when its last descriptor is closed.
        self._epoll = select.epoll()
        self._epoll.register(guest.fd, 0)

    @property
    def is_open(self) -> bool:
        if self._epoll.closed:
            return False
        return b"tfd:" in host.read(b"/proc/self/fdinfo/%d" % self._epoll.fileno())

    @property
    def is_listening(self) -> bool:
        """For a socket that has listened. One that has been shut down counts as hung up."""
        return self.is_open and not self._epoll.poll(0)

    def close(self) -> None:
        self._epoll.close()


class GuestListener(_Watch):
    """A guest's listening socket, which can be published."""

    def __init__(
        self, guest: GuestSocket, address: Address, port: int, *, is_on_host: bool
    ) -> None:
        """`is_on_host`: it really has that very port of the host's 127.0.0.1."""
        super().__init__(guest)
        self.address, self.port, self.is_on_host = _reachable(address), port, is_on_host


def _reachable(address: Address) -> Address:
    if not address.is_unspecified:
        return address
    return _LOOPBACK6 if address.version == 6 else LOOPBACK


class Loopback(Protocol):
    """Connects guests to each other's servers, and the host to a guest's."""

    def connect(self, guest: GuestSocket, raw: bytes) -> int:
        """To a guest that listens there. If none does, ECONNREFUSED, and the socket stays idle."""
        ...

    def listen(self, guest: GuestSocket, backlog: int) -> GuestListener | None:
        """Makes the call in the guest's place. None for what is not TCP."""
        ...

    async def connect_from_host(self, port: int, address: Address | None) -> socket.socket:
        """A connection from the host to a guest's port, at that address or else on loopback."""
        ...

    async def new_socket(self) -> socket.socket:
        """For TCP over IPv4, in the network that guests' sockets are in."""
        ...

    def close(self) -> None: ...


class NamespaceLoopback:
    """The loopback of the sandbox's own network namespace."""

    def __init__(self, supervisor: SupervisorLink) -> None:
        self._supervisor = supervisor

    def listen(self, guest: GuestSocket, backlog: int) -> GuestListener | None:
        guest.socket.listen(backlog)
        if not guest.is_tcp:
            return None
        address, port = guest.own_end
        return GuestListener(guest, ipaddress.ip_address(address), port, is_on_host=False)

    async def new_socket(self) -> socket.socket:
        return await self._supervisor.socket_inside(socket.AF_INET)

    def connect(self, guest: GuestSocket, raw: bytes) -> int:
        result = guest.connect(raw)
        # On loopback a refusal has come already. A second call collects it.
        return guest.connect(raw) if result == -errno.EINPROGRESS and guest.is_idle else result

    async def connect_from_host(self, port: int, address: Address | None) -> socket.socket:
        inside = self._supervisor.socket_inside
        if address:
            family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
            return await connected(await inside(family), (str(address), port))
        try:
            return await connected(await inside(socket.AF_INET), ("127.0.0.1", port))
        except ConnectionRefusedError:
            return await connected(await inside(socket.AF_INET6), ("::1", port))

    def close(self) -> None:
        pass


@dataclass(slots=True)
class _Bound:
    """A guest's bound socket: the address that it asked for, and the port that it got."""

    watch: _Watch
    address: Address
    port: int
    real_port: int
    family: int
    takes_both: bool
    has_listened: bool = False

    @property
    def is_listening(self) -> bool:
        return self.has_listened and self.watch.is_listening

    def takes(self, address: Address) -> bool:
        if not self.address.is_unspecified:
            return address == self.address
        return self.takes_both or address.version == self.address.version


class SimulatedLoopback:
    """On the host's network, each port that a guest binds is really a free one of 127.0.0.1."""

    def __init__(self) -> None:
        self._bound: dict[int, _Bound] = {}
        """By inode."""

    def bind(self, guest: GuestSocket, raw: bytes) -> None:
        address, port = sockets.unpack_address(raw)
        if not guest.is_tcp or int.from_bytes(raw[:2], "little") != guest.family:
            raise fail(errno.EAFNOSUPPORT)
        if not (address.is_loopback or address.is_unspecified):
            raise fail(errno.EADDRNOTAVAIL)
        if guest.own_end[1]:
            raise fail(errno.EINVAL)
        for inode in [inode for inode, each in self._bound.items() if not each.watch.is_open]:
            self._bound.pop(inode).watch.close()
        if len(self._bound) >= MAX_BOUND:
            raise fail(errno.ENOBUFS)
        takes_both = address.version == 6 and not guest.is_v6_only
        self._check_free(guest, address, port, takes_both=takes_both)
        # Bound to a port by its number, a socket can never be bound anew.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            real = probe.getsockname()[1]
        calls.bind(guest.fd, guest.on_loopback(real))
        self._bound[guest.inode] = _Bound(
            _Watch(guest), address, port or real, real, guest.family, takes_both
        )

    def _check_free(
        self, guest: GuestSocket, address: Address, port: int, *, takes_both: bool
    ) -> None:
        if guest.option(socket.SO_REUSEPORT):
            return
        for inode, other in self._bound.items():
            is_wider = address.is_unspecified and (
                takes_both or address.version == other.address.version
            )
            if other.port == port and inode != guest.inode and (is_wider or other.takes(address)):
                if other.is_listening:
                    raise fail(errno.EADDRINUSE)

    def listen(self, guest: GuestSocket, backlog: int) -> GuestListener:
        if guest.inode not in self._bound:
            anywhere = ipaddress.ip_address("::" if guest.family == socket.AF_INET6 else 0)
            self.bind(guest, sockets.pack_address(guest.family, anywhere, 0))
        bound = self._bound[guest.inode]
        if guest.own_end != (str(LOOPBACK), bound.real_port):
            raise fail(errno.EINVAL)
        self._check_free(guest, bound.address, bound.port, takes_both=bound.takes_both)
        bound.has_listened = True
        guest.socket.listen(backlog)
        is_on_host = bound.port == bound.real_port
        return GuestListener(guest, bound.address, bound.port, is_on_host=is_on_host)

    async def new_socket(self) -> socket.socket:
        return socket.socket()

    def _real_port(self, address: Address, port: int) -> int | None:
        address = _reachable(address)
        found = (b for b in self._bound.values() if b.port == port and b.takes(address))
        return next((each.real_port for each in found if each.is_listening), None)

    def connect(self, guest: GuestSocket, raw: bytes) -> int:
        real = self._real_port(*sockets.unpack_address(raw))
        return -errno.ECONNREFUSED if real is None else guest.connect(guest.on_loopback(real))

    async def connect_from_host(self, port: int, address: Address | None) -> socket.socket:
        real = self._real_port(address or LOOPBACK, port) or self._real_port(_LOOPBACK6, port)
        if real is None:
            raise fail(errno.ECONNREFUSED)
        return await connected(socket.socket(), (str(LOOPBACK), real))

    def address(self, guest: GuestSocket) -> bytes:
        """What a socket that was bound here, or accepted from one, is to be called. Any thread."""
        port = guest.own_end[1] if guest.is_tcp else 0
        for inode, each in reversed(list(self._bound.items())):
            if each.real_port == port and each.family == guest.family:
                is_as_bound = inode == guest.inode or not each.address.is_unspecified
                address = each.address if is_as_bound else LOOPBACK
                return sockets.pack_address(each.family, address, each.port)
        return b""

    def close(self) -> None:
        while self._bound:
            self._bound.popitem()[1].watch.close()


class HostPorts:
    """The ports that the host listens on, to tell a guest's refusal from a mere absence."""

    def __init__(self) -> None:
        self._ports: set[int] = set()
        self._until = 0.0

    def __contains__(self, port: int) -> bool:
        if time.monotonic() > self._until:
            self._ports = {*_listening("/proc/net/tcp"), *_listening("/proc/net/tcp6")}
            self._until = time.monotonic() + _LISTING_VALID
        return port in self._ports


def _listening(table: str) -> list[int]:
    """The table lists listening sockets first."""
    found = []
    with suppress(OSError), open(table, "rb") as file:
        for row in map(bytes.split, file):
            if row[3] == _LISTENING:
                found.append(int(row[1].rpartition(b":")[2], 16))
            elif row[0] != b"sl":
                break
    return found
