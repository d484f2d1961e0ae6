"""The little of RFC 1035 that the sandbox's name server needs. Nothing here does any I/O."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from chimera.policy import hosts

A, AAAA, SVCB, HTTPS = 1, 28, 64, 65
NO_ERROR, FAILURE, NO_SUCH_NAME = 0, 2, 3
PORT = 53

_HEADER = struct.Struct("!6H")
_IS_REPLY, _OPCODE, _RECURSE, _CAN_RECURSE = 0x8000, 0x7800, 0x100, 0x80
_INTERNET, _MAX_LABEL = 1, 63
_SECONDS_VALID = 30
_FIRST_NAME = b"\xc0\x0c"


@dataclass(frozen=True, slots=True)
class DnsQuestion:
    """The one question of a DNS query."""

    id: int
    name: str | None
    """Canonical. None for what no host could be called."""
    kind: int
    raw: bytes
    """As it came, since a client may compare the letters' case."""


def question(message: bytes) -> DnsQuestion:
    """Raises ValueError for all but a plain query."""
    if len(message) < _HEADER.size:
        raise ValueError("too short")
    number, flags, count, *_ = _HEADER.unpack_from(message)
    if flags & (_IS_REPLY | _OPCODE) or count != 1:
        raise ValueError("no plain query")
    labels, offset = [], _HEADER.size
    while offset < len(message) and (length := message[offset]):
        if length > _MAX_LABEL or offset > 255 + _HEADER.size:
            raise ValueError("a pointer, or too long a name")
        labels.append(message[offset + 1 : offset + 1 + length])
        offset += 1 + length
    if offset + 5 > len(message):
        raise ValueError("too short")
    kind, group = struct.unpack_from("!HH", message, offset + 1)
    name = _name(labels) if group == _INTERNET else None
    return DnsQuestion(number, name, kind, message[_HEADER.size : offset + 5])


def _name(labels: list[bytes]) -> str | None:
    if any(b"." in label or b":" in label for label in labels):
        return None
    try:
        name = hosts.canonical(b".".join(labels).decode("ascii"))
    except ValueError:
        return None
    return None if hosts.address_of(name) else name


def reply(asked: DnsQuestion, code: int, addresses: Sequence[bytes] = ()) -> bytes:
    flags = _IS_REPLY | _RECURSE | _CAN_RECURSE | code
    records = (
        _FIRST_NAME + struct.pack("!HHIH", asked.kind, _INTERNET, _SECONDS_VALID, len(each)) + each
        for each in addresses
    )
    return _HEADER.pack(asked.id, flags, 1, len(addresses), 0, 0) + b"".join((asked.raw, *records))


def query(number: int, asked: DnsQuestion) -> bytes:
    """The same question, with nothing else that the guest has put into its message."""
    return _HEADER.pack(number, _RECURSE, 1, 0, 0, 0) + asked.raw[:-4].lower() + asked.raw[-4:]


def passed_on(answer: bytes, sent: bytes, asked: DnsQuestion) -> bytes | None:
    """A server's answer to `sent`, as one to the guest. None if it answers something else."""
    end = len(sent)
    if answer[:2] != sent[:2] or answer[_HEADER.size : end].lower() != sent[_HEADER.size :].lower():
        return None
    return struct.pack("!H", asked.id) + answer[2 : _HEADER.size] + asked.raw + answer[end:]
