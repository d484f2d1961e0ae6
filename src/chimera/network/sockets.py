"""Socket addresses as system calls take them, and guests' sockets in the supervisor's hands."""

import errno
import ipaddress
import os
import socket
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from chimera.linux import calls
from chimera.network import namespace
from chimera.policy.hosts import Address

LOOPBACK = ipaddress.IPv4Address("127.0.0.1")
OWN = frozenset(map(ipaddress.ip_address, (namespace.OWN_IPV4, namespace.OWN_IPV6)))
_CLOSED = 7  # of the TCP states
_SIZES = {socket.AF_INET.value: 16, socket.AF_INET6.value: 24}


class UnreachableError(OSError):
    """Its text says why for a guest to read, and holds no credential."""


class AddressDeniedError(UnreachableError):
    """The policy refuses the address that a name has led to. The denial is logged already."""


@dataclass(frozen=True, slots=True)
class Outbound:
    """A connection on its way to a server."""

    socket: socket.socket
    """Connected, and not blocking."""
    proxy_headers: Mapping[bytes, bytes] | None = None
    """If not None, the far end is a proxy: requests need absolute targets, and these headers."""


def fail(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def is_inside(address: Address) -> bool:
    """Whether what is sent there stays in a guest's network namespace."""
    return address.is_loopback or address.is_unspecified or address.is_multicast or address in OWN


def unpack_address(raw: bytes) -> tuple[Address, int]:
    """An IPv4 address that is mapped into IPv6 comes out as IPv4."""
    family, port = int.from_bytes(raw[:2], "little"), int.from_bytes(raw[2:4])
    if len(raw) < _SIZES.get(family, 1 << 16):
        raise fail(errno.EINVAL)
    if family == socket.AF_INET:
        return ipaddress.IPv4Address(raw[4:8]), port
    address = ipaddress.IPv6Address(raw[8:24])
    return address.ipv4_mapped or address, port


def pack_address(family: int, address: Address, port: int) -> bytes:
    head = struct.pack("H", family) + port.to_bytes(2)
    if family == socket.AF_INET:
        return head + address.packed + bytes(8)
    mapping = bytes(10) + b"\xff\xff" if address.version == 4 else b""
    return head + bytes(4) + mapping + address.packed + bytes(4)


class GuestSocket:
    """A guest's socket. Its flags are shared with the guest, so they are left as they were."""

    def __init__(self, fd: int) -> None:
        """Owns `fd`. Raises OSError if that is no socket."""
        try:  # SOCK_NONBLOCK only keeps Python from applying its default timeout.
            self.socket = socket.socket(socket.AF_INET6, socket.SOCK_NONBLOCK, 0, fd)
        except OSError:
            os.close(fd)
            raise
        self.fd, self.inode = fd, os.fstat(fd).st_ino
        self.family = self.option(socket.SO_DOMAIN)
        is_stream = self.family in _SIZES and self.option(socket.SO_TYPE) == socket.SOCK_STREAM
        protocols = (socket.IPPROTO_TCP, socket.IPPROTO_MPTCP)  # Go's servers ask for the second.
        self.is_tcp = is_stream and self.option(socket.SO_PROTOCOL) in protocols

    def option(self, name: int, level: int = socket.SOL_SOCKET) -> int:
        return self.socket.getsockopt(level, name)

    @property
    def is_idle(self) -> bool:
        return self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _CLOSED

    @property
    def is_v6_only(self) -> bool:
        return self.family == socket.AF_INET6 and bool(
            self.option(socket.IPV6_V6ONLY, socket.IPPROTO_IPV6)
        )

    @property
    def own_end(self) -> tuple[str, int]:
        host, port, *_ = self.socket.getsockname()
        return host.removeprefix("::ffff:"), port

    def on_loopback(self, port: int) -> bytes:
        """Readies it for that port of 127.0.0.1, and returns the address."""
        if self.is_v6_only:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        return pack_address(self.family, LOOPBACK, port)

    def connect(self, address: bytes) -> int:
        """The call's result. It never waits."""
        was_blocking = os.get_blocking(self.fd)
        try:
            if was_blocking:
                os.set_blocking(self.fd, False)
            calls.connect(self.fd, address)
        except OSError as error:
            return -(error.errno or errno.EIO)
        finally:
            if was_blocking:
                os.set_blocking(self.fd, True)
        return 0

    def connect_loopback(self, port: int) -> int:
        """The same for that port of 127.0.0.1."""
        try:
            address = self.on_loopback(port)
        except OSError as error:
            return -(error.errno or errno.EIO)
        return self.connect(address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()
