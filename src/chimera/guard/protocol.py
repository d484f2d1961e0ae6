"""Where the daemon listens, and the frames on its socket.

A frame is a length, a sort and a body. A client sends one MESSAGE, a JSON object with `version` and
`do`, and gets one back, which has `error` if it was refused. A connection that follows a sandbox or
a cgroup also gets a RECORD for each event.

    register   pid, workspace, audit, deny, exempt   follow and rule the sandbox with this init
    resume     cgroup                                the same again, after a broken connection
    rules      deny, exempt                          replace the rules of the one that is followed
    sync                                             send all records so far, and say how many
    release                                          its guests are gone
    status     after                                 the next sandbox, by its cgroup's id
    watch      path                                  follow this cgroup
"""

import json
import os
import socket
import struct
from typing import Any, NamedTuple

SOCKET = "/run/chimera/guard.sock"
MESSAGE, RECORD = range(2)
MAX_REQUEST = 1 << 20

_PREFIX = struct.Struct("IB")
_CREDENTIALS = struct.Struct("iII")


class Peer(NamedTuple):
    """The credentials of the process at the other end of a socket."""

    pid: int
    uid: int
    gid: int


def address() -> str:
    return os.environ.get("CHIMERA_GUARD_SOCKET") or SOCKET


def peer_of(connection: socket.socket) -> Peer:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return Peer(*_CREDENTIALS.unpack(raw))


def frame(kind: int, body: bytes) -> bytes:
    return _PREFIX.pack(len(body), kind) + body


def message(fields: dict[str, Any]) -> bytes:
    return frame(MESSAGE, json.dumps(fields).encode())


def take(buffer: bytearray, limit: int = 1 << 32) -> tuple[int, bytes] | None:
    """Removes the first frame, if it is whole. Raises ValueError for one that is too long."""
    if len(buffer) < _PREFIX.size:
        return None
    size, kind = _PREFIX.unpack_from(buffer)
    if size > limit:
        raise ValueError(f"a request has at most {limit:,} bytes")
    end = _PREFIX.size + size
    if len(buffer) < end:
        return None
    body = bytes(buffer[_PREFIX.size : end])
    del buffer[:end]
    return kind, body
