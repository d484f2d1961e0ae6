"""Passes guests' UDP and pings between raw sockets in their namespace and sockets of the host's.

Each socket of a guest's gets one of the host's, whatever it sends to, as STUN expects. Only an
address that it has sent to can answer.
"""

import array
import asyncio
import errno
import ipaddress
import socket
import struct
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TypeAlias

from chimera.network import namespace, sockets
from chimera.network.enforcer import Enforcer
from chimera.policy.hosts import Address

Endpoint: TypeAlias = tuple[bytes, int]
"""A packed address, and a port."""

ECHO_REQUEST, ECHO_REPLY = 8, 0
# The types and codes of "destination unreachable", by the length of an address.
PORT_UNREACHABLE = {4: (3, 3), 16: (1, 4)}
PROHIBITED = {4: (3, 13), 16: (1, 1)}
_HOPS = 64

MAX_SOCKETS = 512
MAX_DESTINATIONS = 4096
_MAX_WAITING, _MAX_DECIDING = 32, 256
_IDLE = 180  # in seconds, after which a socket of the host's is closed
_BATCH = 64  # before others get theirs
_BUFFER = 1 << 22
_IP_RECVERR, _IPV6_RECVERR, _IPV6_HDRINCL = 11, 25, 36
_SO_ATTACH_FILTER = 26
_PING_PORT = 0

Decide: TypeAlias = Callable[[Address, int], Awaitable[Address | None]]
"""Gives the real address for a destination, or None if that is refused. Port 0 is ping."""
_Flow: TypeAlias = tuple[Endpoint, Endpoint]
"""The guest's end, and the other as the guest knows it."""

# Classic BPF that leaves out what stays inside, by the first word of the destination.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN, _NETWORK_HEADER = 0x20, 0x15, 0x35, 0x06, 0xFFF00000
_VERDICTS = [(_RETURN, 0, 0, 1 << 17), (_RETURN, 0, 0, 0)]
_OUTBOUND = {
    socket.AF_INET: [
        (_LOAD, 0, 0, _NETWORK_HEADER + 16),
        (_IF_EQUAL, 3, 0, int.from_bytes(namespace.OWN_IPV4)),
        (_IF_AT_LEAST, 0, 1, 127 << 24),
        (_IF_AT_LEAST, 0, 1, 128 << 24),
        *_VERDICTS,
    ],
    socket.AF_INET6: [
        (_LOAD, 0, 0, _NETWORK_HEADER + 24),
        (_IF_EQUAL, 2, 0, int.from_bytes(namespace.OWN_IPV6[:4])),
        (_IF_EQUAL, 1, 0, 0),
        *_VERDICTS,
    ],
}


def udp_packet(source: Endpoint, destination: Endpoint, data: bytes) -> bytes:
    ends, size = source[0] + destination[0], 8 + len(data)
    head = struct.pack("!3H", source[1], destination[1], size)
    check = _checksum(ends + struct.pack("!2H", socket.IPPROTO_UDP, size) + head + data)
    return _ip(ends, socket.IPPROTO_UDP, head + check + data)


def unreachable_packet(
    sender: Endpoint, receiver: Endpoint, why: dict[int, tuple[int, int]]
) -> bytes:
    """What tells `sender` that its datagram has not reached `receiver`."""
    ends, head = receiver[0] + sender[0], bytes(why[len(sender[0])])
    rest = bytes(4) + udp_packet(sender, receiver, b"")
    if len(sender[0]) == 4:
        return _ip(ends, socket.IPPROTO_ICMP, head + _checksum(head + rest) + rest)
    pseudo = ends + struct.pack("!2H", socket.IPPROTO_ICMPV6, 4 + len(rest))
    return _ip(ends, socket.IPPROTO_ICMPV6, head + _checksum(pseudo + head + rest) + rest)


def echo_reply(source: bytes, destination: Endpoint, message: bytes) -> bytes:
    """An ICMP message again, with the destination's port as its identifier."""
    head, rest = bytes((ECHO_REPLY, 0)), destination[1].to_bytes(2) + message[6:]
    return _ip(source + destination[0], socket.IPPROTO_ICMP, head + _checksum(head + rest) + rest)


def split_ipv4(packet: bytes) -> tuple[bytes, bytes, bytes]:
    """The source, the destination and the payload."""
    return packet[12:16], packet[16:20], packet[4 * (packet[0] & 0xF) :]


def _ip(ends: bytes, protocol: int, payload: bytes) -> bytes:
    if len(ends) == 8:  # The kernel fills in the length, the identifier and the checksum.
        return struct.pack("!B7xBB2x", 0x45, _HOPS, protocol) + ends + payload
    return struct.pack("!IHBB", 6 << 28, len(payload), protocol, _HOPS) + ends + payload


def _checksum(data: bytes) -> bytes:
    """A one's complement sum of 16-bit words is a remainder modulo 0xFFFF."""
    return (0xFFFF - int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)


def _attach_filter(to: socket.socket, program: list[tuple[int, int, int, int]]) -> None:
    """Classic BPF, which says how much of each packet the socket takes."""
    code = array.array("B", b"".join(struct.pack("HBBI", *each) for each in program))
    described = struct.pack("HP", len(program), code.buffer_info()[0])
    to.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)


class _HostSocket:
    """A socket of the host's that stands for one of a guest's."""

    def __init__(self, guest: Endpoint, version: int, *, is_ping: bool) -> None:
        family = socket.AF_INET6 if version == 6 else socket.AF_INET
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        self.socket = socket.socket(family, kind, socket.IPPROTO_ICMP if is_ping else 0)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
        if version == 6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, _IPV6_RECVERR, 1)
        else:
            self.socket.setsockopt(socket.IPPROTO_IP, _IP_RECVERR, 1)
        self.guest, self.is_ping, self.used = guest, is_ping, time.monotonic()
        self.peers: dict[str, bytes] = {}
        """Each real address that it has sent to, and the one that the guest knows it by."""


class UdpForwarder:
    """A NAT for UDP and ping, which has each new destination checked."""

    def __init__(
        self, enforcer: Enforcer, decide: Decide, raw: Mapping[str, socket.socket]
    ) -> None:
        """In the network's thread. `raw` has the sockets of `namespace.datagram_routes`."""
        self._enforcer, self._decide, self._loop = enforcer, decide, asyncio.get_running_loop()
        self._decided: dict[_Flow, Address | None] = {}
        self._waiting: dict[_Flow, list[bytes]] = {}
        self._host_sockets: dict[tuple[Endpoint, int, bool], _HostSocket] = {}
        self._injectors = {4: raw.get(namespace.UDP4), 16: raw.get(namespace.UDP6)}
        for name, each in raw.items():
            each.setblocking(False)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
            with suppress(OSError):  # It only saves work.
                _attach_filter(each, _OUTBOUND[each.family])
            if each.family == socket.AF_INET6:
                each.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
                each.setsockopt(socket.IPPROTO_IPV6, _IPV6_HDRINCL, 1)
            else:
                each.setsockopt(socket.IPPROTO_IP, socket.IP_HDRINCL, 1)
            self._loop.add_reader(each, self._capture, each, name == namespace.PING)
        self._loop.call_later(_IDLE, self._expire)

    def _capture(self, raw: socket.socket, is_ping: bool) -> None:
        for _ in range(_BATCH):
            try:
                payload, control, _, sender = raw.recvmsg(1 << 17, socket.CMSG_SPACE(20))
            except OSError:
                return
            if raw.family == socket.AF_INET6:
                source, destination = socket.inet_pton(raw.family, sender[0]), control[0][2][:16]
            else:
                source, destination, payload = split_ipv4(payload)
            if len(payload) < 8:
                continue
            if not is_ping:
                own_port, port = struct.unpack_from("!2H", payload)
                if port != _PING_PORT:
                    self._send(((source, own_port), (destination, port)), payload[8:])
            elif payload[0] == ECHO_REQUEST:
                identifier = int.from_bytes(payload[4:6])
                self._send(((source, identifier), (destination, _PING_PORT)), payload)

    def _send(self, flow: _Flow, data: bytes) -> None:
        if flow in self._decided:
            self._forward(flow, self._decided[flow], data)
        elif waiting := self._waiting.get(flow):
            if len(waiting) < _MAX_WAITING:
                waiting.append(data)
        elif len(self._waiting) < _MAX_DECIDING:
            source, destination = (ipaddress.ip_address(end[0]) for end in flow)
            # What came before the filter was attached may have been meant for another guest.
            if sockets.is_inside(source) and not sockets.is_inside(destination):
                self._waiting[flow] = [data]
                self._enforcer.spawn(self._admit(flow, destination))

    async def _admit(self, flow: _Flow, destination: Address) -> None:
        rules = self._enforcer.rules
        try:
            real = await self._decide(destination, flow[1][1])
        finally:
            waiting = self._waiting.pop(flow)
        if rules is self._enforcer.rules:
            self._decided[flow] = real
        if len(self._decided) > MAX_DESTINATIONS:
            del self._decided[next(iter(self._decided))]
        for data in waiting:
            self._forward(flow, real, data)

    def _forward(self, flow: _Flow, real: Address | None, data: bytes) -> None:
        guest, (known_as, port) = flow
        if real is None:
            self._inject(unreachable_packet(*flow, PROHIBITED), guest)
            return
        with suppress(OSError):  # A datagram may be lost.
            host_socket = self._host_socket(guest, real.version, port == _PING_PORT)
            host = str(real)
            host_socket.peers[host], host_socket.used = known_as, time.monotonic()
            if len(host_socket.peers) > MAX_DESTINATIONS:
                del host_socket.peers[next(iter(host_socket.peers))]
            try:
                host_socket.socket.sendto(data, (host, port))
            except OSError:  # It may have reported the fate of an earlier datagram instead.
                host_socket.socket.sendto(data, (host, port))

    def _host_socket(self, guest: Endpoint, version: int, is_ping: bool) -> _HostSocket:
        key = (guest, version, is_ping)
        if key not in self._host_sockets:
            if len(self._host_sockets) >= MAX_SOCKETS:
                self._drop(min(self._host_sockets, key=lambda each: self._host_sockets[each].used))
            host_socket = self._host_sockets[key] = _HostSocket(guest, version, is_ping=is_ping)
            self._enforcer.supervisor.make_room(host_socket.socket.fileno())
            self._loop.add_reader(host_socket.socket, self._receive, host_socket)
        return self._host_sockets[key]

    def _receive(self, host_socket: _HostSocket) -> None:
        for _ in range(_BATCH):
            try:
                data, (sender, port, *_) = host_socket.socket.recvfrom(1 << 16)
            except OSError:
                self._pass_error(host_socket)
                return
            if (known_as := host_socket.peers.get(sender)) is None:
                continue
            host_socket.used = time.monotonic()
            if host_socket.is_ping:
                packet = echo_reply(known_as, host_socket.guest, data)
            else:
                packet = udp_packet((known_as, port), host_socket.guest, data)
            self._inject(packet, host_socket.guest)

    def _pass_error(self, host_socket: _HostSocket) -> None:
        with suppress(OSError):
            _, control, _, receiver = host_socket.socket.recvmsg(0, 256, socket.MSG_ERRQUEUE)
            is_refused = control and struct.unpack_from("I", control[0][2]) == (errno.ECONNREFUSED,)
            if is_refused and (known_as := host_socket.peers.get(receiver[0])):
                flow = (host_socket.guest, (known_as, receiver[1]))
                self._inject(unreachable_packet(*flow, PORT_UNREACHABLE), host_socket.guest)

    def _inject(self, packet: bytes, guest: Endpoint) -> None:
        if raw := self._injectors[len(guest[0])]:
            with suppress(OSError):
                raw.sendto(packet, (socket.inet_ntop(raw.family, guest[0]), 0))

    def _expire(self) -> None:
        before = time.monotonic() - _IDLE
        for key in [key for key, each in self._host_sockets.items() if each.used < before]:
            self._drop(key)
        self._loop.call_later(_IDLE, self._expire)

    def _drop(self, key: tuple[Endpoint, int, bool]) -> None:
        with self._host_sockets.pop(key).socket as ours:
            self._loop.remove_reader(ours)

    def apply_rules(self) -> None:
        """The rules have changed, so every destination is decided anew."""
        self._decided.clear()
        for host_socket in self._host_sockets.values():
            host_socket.peers.clear()

    def close(self) -> None:
        for key in list(self._host_sockets):
            self._drop(key)
