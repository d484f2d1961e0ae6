"""Which addresses lead to this machine, at this moment.

They are those of the kernel's `local` routing table. It has each interface's addresses and
broadcast addresses, and also ranges that no interface lists, as a cloud's load balancer adds them.
"""

import errno
import ipaddress
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress

from chimera.policy.hosts import Address, Range

_HEADER, _ROUTE, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("8BI"), struct.Struct("HH")
_ERROR, _DONE, _GET_ROUTE = 2, 3, 26
_DUMP_REQUEST, _DUMP_INTERRUPTED = 0x301, 0x10
_SOL_NETLINK, _STRICT_CHECK = 270, 12
_ROUTE_GROUPS = 0x40 | 0x400  # RTMGRP_IPV4_ROUTE and RTMGRP_IPV6_ROUTE
_LOCAL_TABLE, _DESTINATION = 255, 1
_DELIVERED_HERE = (2, 3, 4)  # RTN_LOCAL, RTN_BROADCAST and RTN_ANYCAST
_BUFFER = 1 << 16


class OwnAddresses:
    """The set of this machine's addresses, read again when a route changes."""

    def __init__(self) -> None:
        self._changes: socket.socket | None = None
        """Readable once a route has changed since `_ranges` was read."""
        self._ranges: list[Range] = []
        self._lock = threading.Lock()  # `chimera policy` asks from another thread.

    def __contains__(self, address: Address) -> bool:
        with self._lock:
            ranges = self._current()
        return any(address in each for each in ranges) if ranges else _can_bind(address)

    def _current(self) -> list[Range]:
        if self._is_stale():
            self.close()
            with suppress(OSError):
                self._changes = _netlink()
                self._changes.bind((0, _ROUTE_GROUPS))
                self._ranges = [*_local_routes(socket.AF_INET), *_local_routes(socket.AF_INET6)]
        if not self._ranges:
            self.close()
        return self._ranges

    def _is_stale(self) -> bool:
        if self._changes is None:
            return True
        try:
            self._changes.recv(1, socket.MSG_DONTWAIT)
        except OSError as error:
            return error.errno != errno.EAGAIN
        return True

    def close(self) -> None:
        if self._changes:
            self._changes.close()
        self._changes, self._ranges = None, []


def _netlink() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)


def _local_routes(family: int) -> Iterator[Range]:
    with _netlink() as kernel:
        with suppress(OSError):  # Before Linux 4.20, the answer has every table.
            kernel.setsockopt(_SOL_NETLINK, _STRICT_CHECK, 1)
        request = _ROUTE.pack(family, 0, 0, 0, _LOCAL_TABLE, 0, 0, 0, 0)
        size = _HEADER.size + len(request)
        kernel.send(_HEADER.pack(size, _GET_ROUTE, _DUMP_REQUEST, 1, 0) + request)
        for route in _answers(kernel):
            its_family, prefix, _, _, table, _, _, kind, _ = _ROUTE.unpack_from(route)
            if its_family == family and table == _LOCAL_TABLE and kind in _DELIVERED_HERE:
                everything = bytes(4 if family == socket.AF_INET else 16)
                start = _attribute(route[_ROUTE.size :], _DESTINATION) or everything
                yield ipaddress.ip_network((start, prefix), strict=False)


def _answers(kernel: socket.socket) -> Iterator[bytes]:
    while True:
        data = kernel.recv(_BUFFER)
        while data:
            size, kind, flags, _, _ = _HEADER.unpack_from(data)
            if kind == _ERROR or flags & _DUMP_INTERRUPTED:
                raise OSError(errno.EIO, "the routing table cannot be read")
            if kind == _DONE:
                return
            yield data[_HEADER.size : size]
            data = data[_aligned(size) :]


def _attribute(data: bytes, wanted: int) -> bytes | None:
    while data:
        size, kind = _ATTRIBUTE.unpack_from(data)
        if kind == wanted:
            return data[_ATTRIBUTE.size : size]
        data = data[_aligned(size) :]
    return None


def _aligned(size: int) -> int:
    return (size + 3) & ~3


def _can_bind(address: Address) -> bool:
    """Where netlink is refused or has no such table, as in gVisor. A doubt counts as a yes."""
    try:
        with socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True
