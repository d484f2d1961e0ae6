"""Finds the name that a TLS client asks for.

The ssl module's own hook prints a traceback for a name that is not ASCII, which a guest can send.
"""

from __future__ import annotations

from chimera.network.http.wire import Wire
from chimera.network.outside import HIGHEST_SNIFF

_HANDSHAKE = 22


async def server_name(wire: Wire) -> bytes | None:
    """Leaves the bytes unread. Raises ValueError if they are no ClientHello."""
    seen, hello, at = bytearray(), bytearray(), 0
    while len(hello) < 4 + int.from_bytes(hello[1:4]):
        end = at + 5 + int.from_bytes(seen[at + 3 : at + 5])
        if (len(seen) > at and seen[at] != _HANDSHAKE) or end > HIGHEST_SNIFF:
            raise ValueError("no TLS")
        if len(seen) >= end:
            hello += seen[at + 5 : end]
            at = end
        elif data := await wire.read():
            seen += data
        else:
            raise ConnectionResetError
    wire.unread(bytes(seen))
    rest = bytes(hello[38:])
    for width in (1, 2, 1):  # the session, the ciphers and the compression methods
        _, rest = _field(rest, width)
    rest, _ = _field(rest, 2)
    while rest:
        kind, (value, rest) = rest[:2], _field(rest[2:], 2)
        if kind == b"\0\0":
            return _field(value[3:], 2)[0]
    return None


def _field(data: bytes, width: int) -> tuple[bytes, bytes]:
    end = width + int.from_bytes(data[:width])
    return data[width:end], data[end:]
