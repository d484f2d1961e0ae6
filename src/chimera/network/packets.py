"""IP, UDP and ICMP packets as raw sockets take them. Nothing here does any I/O."""

from __future__ import annotations

import socket
import struct
from typing import TypeAlias

Endpoint: TypeAlias = tuple[bytes, int]
"""A packed address, and a port."""

ECHO_REQUEST, ECHO_REPLY = 8, 0
# The types and codes of "destination unreachable", by the length of an address.
PORT_UNREACHABLE = {4: (3, 3), 16: (1, 4)}
PROHIBITED = {4: (3, 13), 16: (1, 1)}
_HOPS = 64


def udp(source: Endpoint, destination: Endpoint, data: bytes) -> bytes:
    ends, size = source[0] + destination[0], 8 + len(data)
    head = struct.pack("!3H", source[1], destination[1], size)
    check = _checksum(ends + struct.pack("!2H", socket.IPPROTO_UDP, size) + head + data)
    return _ip(ends, socket.IPPROTO_UDP, head + check + data)


def unreachable(sender: Endpoint, receiver: Endpoint, why: dict[int, tuple[int, int]]) -> bytes:
    """What tells `sender` that its datagram has not reached `receiver`."""
    ends, head = receiver[0] + sender[0], bytes(why[len(sender[0])])
    rest = bytes(4) + udp(sender, receiver, b"")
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
